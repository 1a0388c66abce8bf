"""Hidden states -> log-probs, without ever holding a whole tokens x vocabulary tensor.

Each loop over chunks writes into results made beforehand. A small tensor kept from every round would sit beside
the freed chunk, which glibc then finds too small for the next aligned one, and memory would grow to the whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.model.native.linear import fits_weight
from grouptune.model.native.softmax import Logprobs
from grouptune.model.weights import gradient_of, master_of

CPU_CHUNK_ELEMENTS = 2**20  # 4 MB of logits, which stay in the cache between passes over them
GPU_CHUNK_ELEMENTS = 2**25
MIN_CHUNK_COLUMNS = 256
DESCRIBED_ROWS = 64


@dataclass(frozen=True)
class Head:
    projection: nn.Linear | None  # None when the model's features are its logits already
    vocabulary: int | None = None  # ids from here on have no token, and get no probability
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: PreTrainedModel, vocabulary: int | None) -> "Head":
        """The head as the config describes it. `probe` checks it against the model's own logits."""
        config = model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        softcap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        return cls(model.get_output_embeddings(), vocabulary, scale, softcap)

    def logits(self, features: Tensor) -> Tensor:
        """[rows, vocabulary] in fp32, for the few rows of a decode step."""
        projected = features if self.projection is None else self.projection(features)
        return self.finish(projected[..., : self.vocabulary])

    def logprobs(
        self, features: Tensor, rows: Tensor, tokens: Tensor, temperature: float, known: Tensor | None = None
    ) -> Tensor:
        """log p(tokens[i] | features[rows[i]]). A row where the tree forks serves several tokens.

        If the result is `known` from sampling on the same features, only the backward pass does any work.
        """
        if self.projection is None:
            return (self.logits(features) / temperature).log_softmax(-1)[rows, tokens]
        weight, bias = self.projection.weight, self.projection.bias
        if bias is None and self.softcap is None and fits_weight(weight):
            return Logprobs.apply(features, weight, rows, tokens, self.vocabulary, self.scale / temperature, known)
        result: Tensor = _ChunkedLogprobs.apply(features, weight, bias, rows, tokens, self, temperature, known)
        return result

    @torch.no_grad()
    def describe(self, features: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Each row's entropy and likeliest token, which cost a pass of their own."""
        entropies = features.new_empty(len(features), dtype=torch.float32)
        likeliest = features.new_empty(len(features), dtype=torch.long)
        for start in range(0, len(features), DESCRIBED_ROWS):
            span = slice(start, start + DESCRIBED_ROWS)
            logprobs = (self.logits(features[span]) / temperature).log_softmax(-1)
            entropies[span], likeliest[span] = -logprobs.exp().mul_(logprobs).nansum(-1), logprobs.argmax(-1)
        return entropies, likeliest

    def finish(self, projected: Tensor) -> Tensor:
        logits = projected.float() if self.scale == 1 else projected.float() * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


@dataclass(frozen=True)
class _Chunk:
    span: slice  # of the vocabulary
    logits: Tensor  # [rows, columns], after the temperature
    columns: Tensor  # [tokens]: where each wanted token is, if it is `inside` this chunk
    inside: Tensor


def _spans(features: Tensor, weight: Tensor, head: Head) -> list[slice]:
    """Cutting the vocabulary and not the tokens lets each slice of the weight's gradient be written once."""
    elements = CPU_CHUNK_ELEMENTS if features.is_cpu else GPU_CHUNK_ELEMENTS
    width = max(1, elements // len(features) // MIN_CHUNK_COLUMNS) * MIN_CHUNK_COLUMNS
    size = min(head.vocabulary or len(weight), len(weight))
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]


def _chunks(
    features: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, head: Head, temperature: float
) -> Iterator[_Chunk]:
    for span in _spans(features, weight, head):
        logits = head.finish(F.linear(features, weight[span], None if bias is None else bias[span]))
        if temperature != 1:
            logits /= temperature
        inside = (tokens >= span.start) & (tokens < span.stop)
        yield _Chunk(span, logits, (tokens - span.start) * inside, inside)


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps one normaliser for each row, and computes the logits again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        tokens: Tensor,
        head: Head,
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
            by_chunk = features.new_empty(len(_spans(features, weight, head)), len(features), dtype=torch.float32)
            picked = torch.full(tokens.shape, -torch.inf, device=features.device)
            for number, chunk in enumerate(_chunks(features, weight, bias, tokens, head, temperature)):
                by_chunk[number] = chunk.logits.logsumexp(-1)
                picked = torch.where(chunk.inside, chunk.logits[rows, chunk.columns], picked)
            normaliser = by_chunk.logsumexp(0)
        ctx.save_for_backward(features, weight, bias, rows, tokens, normaliser)
        ctx.head, ctx.temperature, ctx.master = head, temperature, master_of(weight)
        return picked - normaliser[rows]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, rows, tokens, normaliser = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        upstream = upstream * (head.scale / temperature)
        by_row = torch.zeros_like(normaliser).index_add_(0, rows, upstream)[:, None]
        features_grad = torch.zeros_like(features, dtype=torch.float32)
        # A master takes its gradient slice by slice, which spares a tensor of the whole table for each micro-batch.
        master = ctx.master if ctx.needs_input_grad[1] else None
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] and master is None else None
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None

        for chunk in _chunks(features, weight, bias, tokens, head, temperature):
            # d logprob / d logits = onehot - softmax
            grad = (chunk.logits - normaliser[:, None]).exp_().mul_(-by_row)
            grad.view(-1).index_add_(0, rows * grad.shape[1] + chunk.columns, upstream * chunk.inside)
            if head.softcap is not None:
                grad *= 1 - (chunk.logits * (temperature / head.softcap)).square()
            grad = grad.to(weight.dtype)
            features_grad += grad @ weight[chunk.span]
            if master is not None:
                gradient_of(master)[chunk.span].add_(grad.T @ features)
            elif weight_grad is not None:
                torch.mm(grad.T, features, out=weight_grad[chunk.span])
            if bias_grad is not None:
                bias_grad[chunk.span] = grad.sum(0)
        if weight_grad is not None:
            weight_grad[chunk.span.stop :] = 0  # the spare ids
        return features_grad.to(features.dtype), weight_grad, bias_grad, None, None, None, None, None
