"""The kernels of elementwise.c, for autograd. All inputs are contiguous, but for a rotation's."""

from typing import Any

import torch
from torch import Tensor

from grouptune.model.native.library import kernels

NORM_ROWS = 64  # that one thread adds up


def run(function: Any, *arguments: Any) -> Tensor:
    """autograd's own way to the forward pass costs more than a decode step's kernel."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(None, *arguments)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, width = torch.empty_like(inputs), inputs.shape[-1]
        kernels().norm(inputs.data_ptr(), weight.data_ptr(), result.data_ptr(), inputs.numel() // width, width, epsilon)
        if ctx:
            ctx.save_for_backward(inputs, weight)
            ctx.epsilon = epsilon
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, upstream = inputs.numel() // len(weight), upstream.contiguous()
        gradient, sums = (
            torch.empty_like(inputs),
            torch.zeros((-(-rows // NORM_ROWS), len(weight)), dtype=torch.float32),
        )
        pointers = (tensor.data_ptr() for tensor in (upstream, inputs, weight, gradient, sums))
        kernels().norm_backward(*pointers, rows, len(weight), NORM_ROWS, ctx.epsilon)
        return gradient, sums.sum(0), None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        result = torch.empty_like(gate)
        kernels().gate(gate.data_ptr(), up.data_ptr(), result.data_ptr(), gate.numel())
        if ctx:
            ctx.save_for_backward(gate, up)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        tensors = upstream.contiguous(), gate, up, torch.empty_like(gate), torch.empty_like(up)
        kernels().gate_backward(*(tensor.data_ptr() for tensor in tensors), gate.numel())
        return tensors[-2:]


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        result = torch.empty_like(inputs)
        kernels().gelu(inputs.data_ptr(), None, result.data_ptr(), inputs.numel())
        if ctx:
            ctx.save_for_backward(inputs)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (inputs,) = ctx.saved_tensors
        tensors = inputs, upstream.contiguous(), torch.empty_like(inputs)
        kernels().gelu(*(tensor.data_ptr() for tensor in tensors), upstream.numel())
        return tensors[-1]


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if ctx:
            ctx.angles = cos, sin
        return _rotate(values, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate(upstream, ctx.angles[0], ctx.angles[1], backward=True), None, None


def _rotate(values: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    batch, heads, tokens, size = values.shape
    if values.stride()[1:] != (size, heads * size, 1) or batch > 1:  # a projection leaves each token's heads together
        values = values.transpose(1, 2).contiguous().transpose(1, 2)
    result = torch.empty_like(values)
    pointers = values.data_ptr(), cos.data_ptr(), sin.data_ptr(), result.data_ptr()
    kernels().rotate(*pointers, batch * tokens, heads, size, backward)
    return result
