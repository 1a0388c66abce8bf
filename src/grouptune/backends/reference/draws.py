"""Draws a token exactly from a large vocabulary, with only a few hundred random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

BUCKET = 256
SLIVER = 2**-16  # the least of a window that is left, so that rounding never makes it miss every token


def noise_width(vocabulary: int) -> int:
    """Return how many exponential random numbers one draw from this vocabulary takes."""
    return BUCKET - (-vocabulary // BUCKET)


def race(weights: Tensor, rows: Tensor, noise: Tensor, windows: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Draw tokens in proportion to their weights, as argmax(weight / noise): first a bucket, then a token in it.

    Unlike a search of the cumulative sum, rounding changes the result only when the two best are nearly tied. The
    windows for the next draw are returned with the tokens.
    """
    if spare := -weights.shape[1] % BUCKET:
        weights = F.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, BUCKET))  # [rows, buckets, BUCKET]
    bucket, windows = _winner(buckets.sum(-1)[rows], noise[:, BUCKET:], windows)
    member, windows = _winner(buckets[rows, bucket], noise[:, :BUCKET], windows)
    return bucket * BUCKET + member, windows


def _winner(weights: Tensor, noise: Tensor, windows: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Draw an index from the weight that lies in each row's window, and rescale the window to the winner's share."""
    if windows is None:
        return (weights / noise).argmax(-1), None
    ends = weights.cumsum(-1)
    starts, edges = ends - weights, windows * ends[:, -1:]
    inside = weights - (edges[:, :1] - starts).relu() - (ends - edges[:, 1:]).relu()
    index = (inside / noise).argmax(-1, keepdim=True)
    low, high = ((edges - starts.gather(1, index)) / weights.gather(1, index)).unbind(1)
    return index[:, 0], torch.stack([low.clamp(-1, 1 - SLIVER), high.clamp(SLIVER, 2)], dim=1)
