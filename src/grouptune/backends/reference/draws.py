"""Draws a token exactly from a large vocabulary, with only a few hundred random numbers."""

import torch.nn.functional as F
from torch import Tensor

BUCKET = 256


def noise_width(vocabulary: int) -> int:
    """Return how many exponential random numbers one draw from this vocabulary takes."""
    return BUCKET - (-vocabulary // BUCKET)


def race(weights: Tensor, rows: Tensor, noise: Tensor) -> Tensor:
    """Draw tokens in proportion to their weights, as argmax(weight / noise): first a bucket, then a token in it.

    Unlike a search of the cumulative sum, rounding changes the result only when the two best are nearly tied.
    """
    if spare := -weights.shape[1] % BUCKET:
        weights = F.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, BUCKET))  # [rows, buckets, BUCKET]
    bucket = (buckets.sum(-1)[rows] / noise[:, BUCKET:]).argmax(-1)
    return bucket * BUCKET + (buckets[rows, bucket] / noise[:, :BUCKET]).argmax(-1)
