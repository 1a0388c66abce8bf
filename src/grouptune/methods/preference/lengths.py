"""How the lengths of judged answers go with their labels, and with the model's ranking of them."""

import torch
from torch import Tensor

from grouptune.core.state import Metrics

MIN_EXTRA_TOKENS, MIN_EXTRA_SHARE = 3, 0.1  # by which an answer must exceed the other to count as the longer


def length_pairs(chosen_lengths: Tensor, rejected_lengths: Tensor, is_right: Tensor) -> Tensor:
    """[pairs, 3], for `length_metrics`. `is_right` says whether the model prefers the chosen answer."""
    return torch.stack([chosen_lengths.double(), rejected_lengths.double(), is_right.double()], dim=-1)


def length_metrics(pairs: Tensor) -> Metrics:
    """The shares of pairs whose chosen answer is the longer and the shorter, and the model's accuracy on each kind."""
    chosen, rejected, is_right = pairs.T
    least = (MIN_EXTRA_SHARE * chosen.maximum(rejected)).clamp(min=MIN_EXTRA_TOKENS)
    metrics = {}
    for kind, is_kind in (("longer", chosen - rejected >= least), ("shorter", rejected - chosen >= least)):
        metrics[f"lengths/chosen_{kind}"] = is_kind.double().mean().item()
        if is_kind.any():
            metrics[f"lengths/accuracy_if_{kind}"] = is_right[is_kind].mean().item()
    return metrics
