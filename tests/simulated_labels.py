"""Policies that know a share of the held-out labels and guess the rest, as the doctor judges them."""

import numpy as np
from diagnosed import in_rows, severity

from grouptune.methods.baselines.pairs import compare


def verdict(seed, rows, labels, share_known):
    """The severity of `ignores_input`, or None."""
    rng = np.random.default_rng(seed)
    gold, partners = rng.integers(labels, size=rows), np.arange(rows) ^ 1
    answers = np.where(rng.random(rows) < share_known, gold, rng.integers(labels, size=rows))
    own, swapped = (answers == gold).astype(float), (answers[partners] == gold).astype(float)
    metrics = compare(own - swapped, swapped, np.abs(swapped - own[partners]).mean()).metrics("a", "shuffled_prompts")
    row = {"step": 1} | {f"eval_{name}": value for name, value in metrics.items()}
    return severity(in_rows([row]), "ignores_input")
