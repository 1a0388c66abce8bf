"""Linear layers and embeddings whose gradients go straight to the fp32 masters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grouptune.model.native.library import PANEL, fits, kernels
from grouptune.model.weights import gradient_of, master_of

FEW_TOKENS = 128  # with more, oneDNN's own packing of the weight pays


def fits_weight(weight: Tensor) -> bool:
    return not len(weight) % PANEL and weight.is_contiguous() and fits(weight)


def linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """For a weight that fits."""
    if torch.is_grad_enabled():
        return Linear.apply(inputs, weight, bias, None)
    outputs, width = weight.shape
    tokens = inputs.numel() // width
    if not 0 < tokens <= FEW_TOKENS or inputs.dtype != weight.dtype or inputs.shape[-1] != width:
        return F.linear(inputs, weight, bias)
    inputs, result = inputs.contiguous(), inputs.new_empty((*inputs.shape[:-1], outputs))
    offsets = None if bias is None else bias.data_ptr()
    kernels().few_tokens(inputs.data_ptr(), weight.data_ptr(), offsets, result.data_ptr(), tokens, width, outputs)
    return result


def weight_gradient(weight: Tensor, upstream: Tensor, inputs: Tensor) -> Tensor | None:
    """From [tokens, outputs] and [tokens, inputs]. None if it has been added to the master's."""
    master = master_of(weight)
    if master is None or not len(inputs) or not fits_weight(weight):
        return upstream.T @ inputs
    adds, upstream, inputs = master.grad is not None, upstream.contiguous(), inputs.contiguous()
    if master.grad is None:
        master.grad = torch.empty_like(master)
    pointers = upstream.data_ptr(), inputs.data_ptr(), master.grad.data_ptr()
    kernels().weight_gradient(*pointers, *inputs.shape, len(weight), adds)
    return None


class Linear(torch.autograd.Function):
    """It runs anywhere. If the output is `known`, only the backward pass multiplies."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, known: Any) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # itself, and not a saved copy, because it knows its master
        return known() if known else F.linear(inputs, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), weight, flat = ctx.saved_tensors, ctx.weight, upstream.reshape(-1, upstream.shape[-1])
        needs_inputs, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            upstream @ weight if needs_inputs else None,
            weight_gradient(weight, flat, inputs.reshape(-1, inputs.shape[-1])) if needs_weight else None,
            flat.sum(0) if needs_bias else None,
            None,
        )


def is_plain_embedding(layer: nn.Module) -> bool:
    return type(layer) is nn.Embedding and layer.max_norm is None and not layer.scale_grad_by_freq


def embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    """Uses no kernel, so it also serves a policy that has none."""
    if master_of(layer.weight) is None:
        return F.embedding(ids, layer.weight, layer.padding_idx)
    return _Embedding.apply(ids, layer.weight, layer.padding_idx)


class _Embedding(torch.autograd.Function):
    """PyTorch's makes a gradient of the whole table for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.master, ctx.padding = ids, master_of(weight), -1 if padding is None else padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        learns = ctx.ids != ctx.padding
        gradient_of(ctx.master).index_add_(0, ctx.ids[learns], upstream[learns].float())
        return None, None, None
