"""Sums over the vocabulary that a loss can differentiate, without ever holding all logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grouptune.backends.protocol import Projection

CHUNK_ELEMENTS = 2**23
MIN_CHUNK_COLUMNS = 256


class Summaries(NamedTuple):
    """[rows] each, in fp32."""

    entropies: Tensor
    mean_logprobs: Tensor  # over all tokens of the vocabulary


def summarise_logits(logits: Tensor) -> Summaries:
    return _joined(_sums(logits)[None], logits.shape[1])


def summarise_projection(head: Projection, features: Tensor, temperature: float) -> Summaries:
    """As `summarise_logits` of the head's output. Each slice of the vocabulary is computed again for its gradient."""

    def sums(weight: Tensor, bias: Tensor | None) -> Tensor:
        return _sums(head.finish(F.linear(features, weight, bias)) / temperature)

    width = max(MIN_CHUNK_COLUMNS, CHUNK_ELEMENTS // len(features))
    weights = head.weight[: head.vocabulary].split(width)
    biases = [None] * len(weights) if head.bias is None else head.bias[: head.vocabulary].split(width)
    # Made beforehand: a small tensor kept from each round would scatter the heap between the large ones.
    chunks = features.new_empty(len(weights), 3, len(features), dtype=torch.float32)
    for number, part in enumerate(zip(weights, biases, strict=True)):
        chunks[number] = checkpoint(sums, *part, use_reentrant=False, preserve_rng_state=False)
    return _joined(chunks, head.vocabulary)


def _sums(logits: Tensor) -> Tensor:
    """[3, rows]: the log-normaliser of some columns, their mean under their own softmax, and their sum."""
    return torch.stack([logits.logsumexp(-1), (logits.softmax(-1) * logits).sum(-1), logits.sum(-1)])


def _joined(chunks: Tensor, vocabulary: int) -> Summaries:
    normalisers, expectations, totals = chunks.unbind(1)
    normaliser = normalisers.logsumexp(0)
    return Summaries(
        normaliser - (normalisers.softmax(0) * expectations).sum(0), totals.sum(0) / vocabulary - normaliser
    )
