"""Launches the kernels that draw tokens."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from grouptune.backends.cuda.kernels import draws as kernels
from grouptune.backends.protocol import Draws
from grouptune.backends.reference.draws import BUCKET

BUCKETS_AT_ONCE = 8


def draw_tokens(logits: Tensor, temperature: float, candidates: Tensor | None, rows: Tensor, noise: Tensor) -> Draws:
    """Draw a token for each answer from its row of logits, with two kernels that read the logits once."""
    scored = _summed(logits, float(temperature))
    drawn = scored if candidates is None else _summed(candidates, 1.0)
    results = torch.empty_like(rows), logits.new_empty(len(rows)), logits.new_empty(len(rows))
    vocabulary, buckets = logits.shape[1], cdiv(logits.shape[1], BUCKET)
    kernels.race[(len(rows),)](
        *scored, *drawn, rows, noise.contiguous(), *results, vocabulary, buckets, BUCKET, next_power_of_2(buckets)
    )
    return Draws(*results)


def _summed(logits: Tensor, temperature: float) -> tuple[Tensor, int, Tensor, float]:
    """Sum the logits' weights by bucket, and return the logits, their stride, those sums and the temperature."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    buckets = cdiv(logits.shape[1], BUCKET)
    operands = logits, logits.stride(0), logits.new_empty(len(logits), 3, buckets), temperature
    kernels.sum_buckets[len(logits), cdiv(buckets, BUCKETS_AT_ONCE)](
        *operands, logits.shape[1], buckets, BUCKET, BUCKETS_AT_ONCE
    )
    return operands
