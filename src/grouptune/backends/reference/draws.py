"""An exact draw from a large vocabulary, with a few hundred random numbers."""

import torch.nn.functional as F
from torch import Tensor

BUCKET = 256


def noise_width(vocabulary: int) -> int:
    """How many exponential random numbers one draw takes."""
    return BUCKET - (-vocabulary // BUCKET)


def race(weights: Tensor, rows: Tensor, noise: Tensor) -> Tensor:
    """argmax(weight / exponential noise) is an exact draw: first of a bucket, then of a token in it.

    Unlike a search of the cumulative sum, rounding changes the result only when the two best are nearly tied.
    """
    if spare := -weights.shape[1] % BUCKET:
        weights = F.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, BUCKET))  # [rows, buckets, BUCKET]
    bucket = (buckets.sum(-1)[rows] / noise[:, BUCKET:]).argmax(-1)
    return bucket * BUCKET + (buckets[rows, bucket] / noise[:, :BUCKET]).argmax(-1)
