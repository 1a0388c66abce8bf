"""Gives autograd the C kernels for norms, activations and rotations. Only a rotation takes strided inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouptune.backends.cpu.library import Library
from grouptune.backends.cpu.runtime import temporary_like
from grouptune.backends.recomputation import recomputable, save_for_backward, saved_tensors

ROWS_PER_SUM = 32  # of a norm's weight gradient. Fixed, so that the rounding does not depend on the threads


def apply(function: Any, *arguments: Any) -> Tensor:
    """Run an autograd function, and skip autograd's overhead when there will be no backward pass."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(None, *arguments)


def apply_recomputably(function: Any, settings: tuple[object, ...], *inputs: Tensor) -> Tensor:
    """Run an autograd function, and let the next layer's backward pass recompute the result in place of saving it."""
    return recomputable(apply(function, *settings, *inputs), partial(function.forward, None, *settings), *inputs)


class RmsNorm(torch.autograd.Function):
    """Computes the RMS norm and its gradients with the C kernels."""

    @staticmethod
    def forward(ctx: Any, library: Library, epsilon: float, offset: float, inputs: Tensor, weight: Tensor) -> Tensor:
        result, width = temporary_like(inputs), len(weight)
        library.call("rms_norm", inputs, weight, result, inputs.numel() // width, width, epsilon, offset)
        if ctx:
            ctx.save_for_backward(inputs, weight)
            ctx.library, ctx.constants = library, (epsilon, offset)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, width, gradient = inputs.numel() // len(weight), len(weight), temporary_like(inputs)
        sums = torch.zeros((-(-rows // ROWS_PER_SUM), width), dtype=torch.float32)
        tensors = upstream.contiguous(), inputs, weight, gradient, sums
        ctx.library.call("rms_norm_backward", *tensors, rows, width, ROWS_PER_SUM, *ctx.constants)
        return None, None, None, gradient, sums.sum(0)


class Activation(torch.autograd.Function):
    """Computes SwiGLU of two inputs, or GELU of one, and its gradient, with the C kernels."""

    @staticmethod
    def forward(ctx: Any, library: Library, kernel: str, *inputs: Tensor) -> Tensor:
        result = temporary_like(inputs[0])
        library.call(kernel, *inputs, result, result.numel())
        if ctx:
            save_for_backward(ctx, *inputs)
            ctx.library, ctx.kernel = library, kernel
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = saved_tensors(ctx)
        gradients = [temporary_like(tensor) for tensor in inputs]
        ctx.library.call(f"{ctx.kernel}_backward", upstream.contiguous(), *inputs, *gradients, upstream.numel())
        return None, None, *gradients


class Rotation(torch.autograd.Function):
    """Applies the rotary embedding, and its transpose for the gradient, with the C kernels."""

    @staticmethod
    def forward(ctx: Any, library: Library, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if ctx:
            ctx.library, ctx.cos, ctx.sin = library, cos, sin
        return _rotate(library, values, cos, sin, is_backward=False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, _rotate(ctx.library, upstream, ctx.cos, ctx.sin, is_backward=True), None, None


def _rotate(library: Library, values: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    batch, heads, tokens, size = values.shape
    by_token = values.transpose(1, 2).contiguous()  # as a projection leaves them, so this seldom copies
    result = temporary_like(by_token)
    library.call("rotate", by_token, cos, sin, result, batch * tokens, heads, size, is_backward)
    return result.transpose(1, 2).detach()  # autograd would not let the model change a view in place
