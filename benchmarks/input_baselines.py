"""Measure how often `ignores_input` is found for simulated policies. See docs/reference/findings.md."""

import sys
from collections import Counter
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from simulated_labels import verdict

SEEDS = range(20_000, 20_500)  # the tests use lower ones

print("| Rows | Labels | Share known | Found | As a warning |\n| --- | --- | --- | --- | --- |")
for rows, labels, known in product((64, 128, 512), (2, 7), (0, 1 / 3, 2 / 3)):
    found = Counter(verdict(seed, rows, labels, known) for seed in SEEDS)
    shares = (1 - found[None] / len(SEEDS), found["warning"] / len(SEEDS))
    print(f"| {rows} | {labels} | {known:.0%} | {shares[0]:.1%} | {shares[1]:.1%} |")
