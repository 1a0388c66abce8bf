"""Lets backward passes add a weight's gradient straight to its fp32 `.grad`.

Through autograd, each micro-batch would make a tensor of the weight's size, only to add it and free it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def takes_gradient_in_place(weight: Tensor) -> bool:
    """Return whether a backward pass may add straight to this weight's `.grad`: it is fp32, and has no user's hook."""
    if not weight.requires_grad or not weight.is_leaf or not weight.is_contiguous():
        return False
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return (weight.grad_dtype or weight.dtype) == torch.float32 and not has_hooks


def gradient_of(weight: Tensor) -> Tensor:
    """Return a weight's fp32 `.grad`, after filling it with zeros if it has none yet."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=torch.float32)
    return weight.grad


def embedding(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Look up rows of an embedding table. On the CPU, the backward pass adds only to those rows of its gradient."""
    # on a GPU, its mask would stall the host
    if takes_gradient_in_place(weight) and torch.is_grad_enabled() and weight.is_cpu:
        return _Embedding.apply(ids, weight, padding)
    return F.embedding(ids, weight, padding)


class _Embedding(torch.autograd.Function):
    """Gives autograd an embedding lookup that adds to the table's gradient in place."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding = ids, weight, -1 if padding is None else padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        learns = ctx.ids != ctx.padding
        gradient_of(ctx.weight).index_add_(0, ctx.ids[learns], upstream[learns].float())
        return None, None, None
