"""Computes log-probs from the output head with the kernels of softmax.c, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grouptune.backends.cpu.library import Library
from grouptune.backends.reference.linear import TorchProducts

CHUNK_BYTES = 2**27  # of logits. A single chunk may be twice this, and is then kept for the backward pass


@dataclass(frozen=True)
class KernelHead:
    """Computes the logits of an output head that has no bias and no cap, with the C kernels."""

    library: Library
    products: TorchProducts
    weight: Tensor
    vocabulary: int
    scale: float  # already divided by the temperature

    def chunks(self, features: Tensor, most_bytes: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield for each chunk of rows its slice of the features, its unscaled logits and their log-normalisers."""
        size = max(1, most_bytes // (self.vocabulary * features.itemsize))
        size = -(-len(features) // -(-len(features) // size))  # even chunks
        for first in range(0, len(features), size):
            span = slice(first, first + size)
            logits = self.products.forward(features[span], self.weight[: self.vocabulary], None)
            normalisers = torch.empty(len(logits), dtype=torch.float32)
            self.library.call("log_normalisers", logits, normalisers, *logits.shape, self.scale)
            yield span, logits, normalisers
            del logits  # before the next chunk is made. The callers do the same


class Logprobs(torch.autograd.Function):
    """Computes chosen tokens' log-probs and their gradient. Logits that fit in one chunk are kept for the gradient."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, _: Tensor, head: KernelHead, rows: Tensor, tokens: Tensor, known: Tensor | None
    ) -> Tensor:
        """Return the tokens' log-probs. The unused argument is the head's weight, which autograd must see."""
        ctx.save_for_backward(features, rows, tokens)
        ctx.head, ctx.kept = head, []
        if known is not None:
            return known.clone()
        result = torch.empty(len(rows), dtype=torch.float32)
        can_keep = features.requires_grad and len(features) * head.vocabulary * features.itemsize <= 2 * CHUNK_BYTES
        for span, logits, normalisers in head.chunks(features, (1 + can_keep) * CHUNK_BYTES):
            own = (rows >= span.start) & (rows < span.stop)
            own_rows = rows[own] - span.start
            result[own] = logits[own_rows, tokens[own]].float() * head.scale - normalisers[own_rows]
            ctx.kept = [(span, logits, normalisers)] if len(logits) == len(features) else []
            del logits
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (features, rows, tokens), head = ctx.saved_tensors, ctx.head
        chunks, ctx.kept = ctx.kept or head.chunks(features, CHUNK_BYTES), []
        # d logprob / d logits = onehot - softmax
        places, which = (rows * head.vocabulary + tokens).unique(return_inverse=True)
        onehot = upstream.new_zeros(len(places)).index_add_(0, which, upstream * head.scale)
        factors = upstream.new_zeros(len(features)).index_add_(0, rows, upstream * -head.scale)
        features_gradient, weight_gradient = torch.empty_like(features), None
        for span, logits, normalisers in chunks:
            own = (places >= span.start * head.vocabulary) & (places < span.stop * head.vocabulary)
            chosen, flat = places[own] - span.start * head.vocabulary, logits.view(-1)
            own_rows = chosen // head.vocabulary
            # In fp32, because the two terms nearly cancel for a token whose probability is close to 1.
            probabilities = (flat[chosen].float() * head.scale - normalisers[own_rows]).exp()
            head.library.call("scaled_probabilities", logits, normalisers, factors[span], *logits.shape, head.scale)
            flat[chosen] = (onehot[own] + probabilities * factors[span][own_rows]).to(flat.dtype)
            features_gradient[span] = head.products.input_gradient(logits, head.weight[: head.vocabulary])
            part = head.products.accumulate(head.weight, logits, features[span]) if ctx.needs_input_grad[1] else None
            if part is not None:
                weight_gradient = part if weight_gradient is None else weight_gradient.add_(part)
            del logits, flat
        return features_gradient, weight_gradient, None, None, None, None
