"""Computes log-probs from hidden states without ever holding the logits of the whole vocabulary.

Each loop over chunks writes into results made beforehand. A small tensor kept from every round would sit beside
the freed chunk, which glibc then finds too small for the next aligned one, and memory would grow to the whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grouptune.backends.gradients import gradient_of, takes_gradient_in_place
from grouptune.backends.protocol import Projection

CPU_CHUNK_ELEMENTS = 2**20  # 4 MB of logits, which stay in the cache between passes over them
GPU_CHUNK_ELEMENTS = 2**25
MIN_CHUNK_COLUMNS = 256


@dataclass(frozen=True)
class _Chunk:
    """Holds the logits of one slice of the vocabulary, and where the wanted tokens are in it."""

    span: slice  # of the vocabulary
    logits: Tensor  # [rows, columns], after the temperature
    columns: Tensor  # [tokens]: where each wanted token is, if it is `inside` this chunk
    inside: Tensor


def _spans(features: Tensor, head: Projection) -> list[slice]:
    """Cut the vocabulary into chunks. Cutting the tokens instead would write the weight's gradient many times."""
    elements = CPU_CHUNK_ELEMENTS if features.is_cpu else GPU_CHUNK_ELEMENTS
    width = max(1, elements // len(features) // MIN_CHUNK_COLUMNS) * MIN_CHUNK_COLUMNS
    return [slice(start, min(start + width, head.vocabulary)) for start in range(0, head.vocabulary, width)]


def _chunks(
    features: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, head: Projection, temperature: float
) -> Iterator[_Chunk]:
    for span in _spans(features, head):
        logits = head.finish(F.linear(features, weight[span], None if bias is None else bias[span]))
        if temperature != 1:
            logits /= temperature
        inside = (tokens >= span.start) & (tokens < span.stop)
        yield _Chunk(span, logits, (tokens - span.start) * inside, inside)


class ChunkedLogprobs(torch.autograd.Function):
    """Computes chosen tokens' log-probs a chunk of the vocabulary at a time, and the logits again for the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        tokens: Tensor,
        head: Projection,
        temperature: float,
        known: Tensor | None,
    ) -> Tensor:
        if known is not None:
            # Summed in fp32 and then rounded, as the sampler's matrix product was.
            projected = (features[rows].float() * weight[tokens]).sum(-1) + (0 if bias is None else bias[tokens])
            picked = head.finish(projected.to(weight.dtype)) / temperature
            normaliser = picked.new_zeros(len(features)).scatter_reduce_(
                0, rows, picked - known, "amax", include_self=False
            )
        else:
            by_chunk = features.new_empty(len(_spans(features, head)), len(features), dtype=torch.float32)
            picked = torch.full(tokens.shape, -torch.inf, device=features.device)
            for number, chunk in enumerate(_chunks(features, weight, bias, tokens, head, temperature)):
                by_chunk[number] = chunk.logits.logsumexp(-1)
                picked = torch.where(chunk.inside, chunk.logits[rows, chunk.columns], picked)
            normaliser = by_chunk.logsumexp(0)
        ctx.save_for_backward(features, weight, bias, rows, tokens, normaliser)
        ctx.head, ctx.temperature = head, temperature
        return picked - normaliser[rows]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, rows, tokens, normaliser = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        upstream = upstream * (head.scale / temperature)
        by_row = torch.zeros_like(normaliser).index_add_(0, rows, upstream)[:, None]
        features_grad = torch.zeros_like(features, dtype=torch.float32)
        in_place = ctx.needs_input_grad[1] and takes_gradient_in_place(head.weight)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] and not in_place else None
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None

        for chunk in _chunks(features, weight, bias, tokens, head, temperature):
            # d logprob / d logits = onehot - softmax
            grad = (chunk.logits - normaliser[:, None]).exp_().mul_(-by_row)
            grad.view(-1).index_add_(0, rows * grad.shape[1] + chunk.columns, upstream * chunk.inside)
            if head.softcap is not None:
                grad *= 1 - (chunk.logits * (temperature / head.softcap)).square()
            grad = grad.to(weight.dtype)
            features_grad += grad @ weight[chunk.span]
            if in_place:
                gradient_of(head.weight)[chunk.span].add_(grad.T @ features)
            elif weight_grad is not None:
                torch.mm(grad.T, features, out=weight_grad[chunk.span])
            if bias_grad is not None:
                bias_grad[chunk.span] = grad.sum(0)
        if weight_grad is not None:
            weight_grad[chunk.span.stop :] = 0  # rows beyond the vocabulary
        return features_grad.to(features.dtype), weight_grad, bias_grad, None, None, None, None, None
