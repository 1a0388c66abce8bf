"""The head's and the sampler's passes over the vocabulary."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grouptune.model.native.library import PANEL, kernels
from grouptune.model.native.linear import weight_gradient

CHUNK_ELEMENTS = 2**26  # 128 MB of logits


def weigh_tokens(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor] | None:
    """Weights in proportion to the probabilities, and each row's normaliser and entropy. None if it does not fit."""
    if not logits.is_cpu or logits.dtype != torch.float32 or logits.shape[1] % PANEL or not kernels():
        return None
    logits = logits.contiguous()
    results = torch.empty_like(logits), logits.new_empty(len(logits)), logits.new_empty(len(logits))
    kernels().weigh_tokens(logits.data_ptr(), *(t.data_ptr() for t in results), *logits.shape, 1 / temperature)
    return results


def _chunks(
    features: Tensor, weight: Tensor, vocabulary: int | None, scale: float
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The first row of each, its logits and their normalisers."""
    size = max(1, CHUNK_ELEMENTS // len(weight))
    for first in range(0, len(features), size):
        logits = F.linear(features[first : first + size], weight)
        logits[:, vocabulary or len(weight) :] = -torch.inf
        normalisers = torch.empty(len(logits), dtype=torch.float32)
        kernels().normalisers(logits.data_ptr(), normalisers.data_ptr(), *logits.shape, scale)
        yield first, logits, normalisers


class Logprobs(torch.autograd.Function):
    """As `Head.logprobs`. Logits that make a single chunk are kept, so that the backward pass need not repeat them."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        rows: Tensor,
        tokens: Tensor,
        vocabulary: int | None,
        scale: float,
        known: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(features, rows, tokens)
        ctx.weight, ctx.vocabulary, ctx.scale, ctx.kept = weight, vocabulary, scale, []
        if known is not None:
            return known.clone()
        result = torch.empty(len(rows), dtype=torch.float32)
        for first, logits, normalisers in _chunks(features, weight, vocabulary, scale):
            own = (rows >= first) & (rows < first + len(logits))
            result[own] = logits[rows[own] - first, tokens[own]].float() * scale - normalisers[rows[own] - first]
            ctx.kept = [(first, logits, normalisers)] if len(logits) == len(features) else []
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (features, rows, tokens), weight, scale = ctx.saved_tensors, ctx.weight, ctx.scale
        chunks, ctx.kept = ctx.kept or _chunks(features, weight, ctx.vocabulary, scale), []
        # d logprob / d logits = onehot - softmax
        places, which = (rows * len(weight) + tokens).unique(return_inverse=True)
        onehot = upstream.new_zeros(len(places)).index_add_(0, which, upstream * scale)
        factors = upstream.new_zeros(len(features)).index_add_(0, rows, upstream * -scale)
        features_gradient, total = torch.empty_like(features), None
        for first, logits, normalisers in chunks:
            span, flat = slice(first, first + len(logits)), logits.view(-1)
            own = (places >= span.start * len(weight)) & (places < span.stop * len(weight))
            chosen = places[own] - first * len(weight)
            # In fp32, because the two terms nearly cancel for a token that was sure.
            by_row = chosen // len(weight)
            exact = onehot[own] + (flat[chosen].float() * scale - normalisers[by_row]).exp() * factors[span][by_row]
            kernels().probabilities(
                logits.data_ptr(), normalisers.data_ptr(), factors[span].data_ptr(), *logits.shape, scale
            )
            flat[chosen] = exact.to(flat.dtype)
            features_gradient[span] = logits @ weight
            if ctx.needs_input_grad[1] and (part := weight_gradient(weight, logits, features[span])) is not None:
                total = part.float() if total is None else total.add_(part)
        return features_gradient, total, None, None, None, None, None
