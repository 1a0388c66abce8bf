"""Computes differentiable statistics over the whole vocabulary, without holding all logits at once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grouptune.backends.protocol import Projection

CHUNK_ELEMENTS = 2**23
MIN_CHUNK_COLUMNS = 256


class Summaries(NamedTuple):
    """Holds the entropy and the mean log-prob of the next-token distribution at each position, in fp32."""

    entropies: Tensor
    mean_logprobs: Tensor  # over all tokens of the vocabulary


def summarise_logits(logits: Tensor) -> Summaries:
    return _joined(_sums(logits)[None], logits.shape[1])


def summarise_projection(head: Projection, features: Tensor, temperature: float) -> Summaries:
    """Compute each position's entropy and mean log-prob from its features, a slice of the vocabulary at a time.

    Each slice's logits are computed again in the backward pass, instead of being kept.
    """

    def sums(weight: Tensor, bias: Tensor | None) -> Tensor:
        return _sums(head.finish(F.linear(features, weight, bias)) / temperature)

    width = max(MIN_CHUNK_COLUMNS, CHUNK_ELEMENTS // len(features))
    weights = head.weight[: head.vocabulary].split(width)
    biases = [None] * len(weights) if head.bias is None else head.bias[: head.vocabulary].split(width)
    # Allocated first, because small results between the large temporaries would fragment the heap.
    chunks = features.new_empty(len(weights), 3, len(features), dtype=torch.float32)
    for number, part in enumerate(zip(weights, biases, strict=True)):
        chunks[number] = checkpoint(sums, *part, use_reentrant=False, preserve_rng_state=False)
    return _joined(chunks, head.vocabulary)


def _sums(logits: Tensor) -> Tensor:
    """Return the log-sum-exp, the softmax-weighted mean and the sum of each row of logits, as [3, rows]."""
    return torch.stack([logits.logsumexp(-1), (logits.softmax(-1) * logits).sum(-1), logits.sum(-1)])


def _joined(chunks: Tensor, vocabulary: int) -> Summaries:
    normalisers, expectations, totals = chunks.unbind(1)
    normaliser = normalisers.logsumexp(0)
    return Summaries(
        normaliser - (normalisers.softmax(0) * expectations).sum(0), totals.sum(0) / vocabulary - normaliser
    )
