"""Computes a linear layer as three matrix products, of which the forward one can be skipped."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grouptune.backends.gradients import gradient_of, takes_gradient_in_place
from grouptune.backends.recomputation import save_for_backward, saved_tensors


class TorchProducts:
    """Computes a linear layer's output and its two gradients in PyTorch. A backend may override any of them."""

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return a linear layer's output, rounded only once. The bias may also have the output's own shape."""
        if bias is None or bias.ndim == 1:
            return F.linear(inputs, weight, bias)
        return torch.addmm(bias.reshape(-1, len(weight)), inputs.reshape(-1, weight.shape[1]), weight.T).view(
            bias.shape
        )

    def input_gradient(self, upstream: Tensor, weight: Tensor) -> Tensor:
        """Return the gradient of a linear layer's inputs, given that of its outputs."""
        return upstream @ weight

    def weight_gradient(self, upstream: Tensor, inputs: Tensor, total: Tensor, adds: bool) -> None:
        """Compute the gradient of a linear layer's weight into the fp32 `total`.

        With `adds`, add it to what is there.
        """
        if upstream.dtype == total.dtype:
            total.addmm_(upstream.T, inputs, beta=int(adds))
        else:
            (total.add_ if adds else total.copy_)(upstream.T @ inputs)

    def accumulate(self, weight: Tensor, upstream: Tensor, inputs: Tensor) -> Tensor | None:
        """Compute a linear layer's weight gradient.

        Add it to `.grad` and return None if possible, or else return it.
        """
        in_place, outputs = takes_gradient_in_place(weight), upstream.shape[1]
        adds = in_place and weight.grad is not None
        total = gradient_of(weight) if adds else weight.new_empty(weight.shape, dtype=torch.float32)
        self.weight_gradient(upstream, inputs, total[:outputs], adds)
        if not adds and outputs < len(total):
            total[outputs:] = 0
        if not in_place:
            return total
        weight.grad = total
        return None


class Linear(torch.autograd.Function):
    """Gives autograd a linear layer that can skip a known output, and adds its weight's gradient in place."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        known: Callable[[], Tensor] | None,
        products: TorchProducts,
    ) -> Tensor:
        save_for_backward(ctx, *[inputs] * ctx.needs_input_grad[1])
        ctx.weight, ctx.products = weight, products  # the weight itself: a saved copy would not have its `.grad`
        ctx.bias_is_by_token = bias is not None and bias.ndim > 1
        outputs = known() if known else products.forward(inputs, weight, bias)
        return outputs.detach()  # autograd would not let the model change a view in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, flat = ctx.weight, upstream.reshape(-1, upstream.shape[-1]).contiguous()
        needs_inputs, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        width = weight.shape[1]
        return (
            ctx.products.input_gradient(flat, weight).view(*upstream.shape[:-1], width) if needs_inputs else None,
            ctx.products.accumulate(weight, flat, saved_tensors(ctx)[0].reshape(-1, width)) if needs_weight else None,
            (upstream if ctx.bias_is_by_token else flat.sum(0)) if needs_bias else None,
            None,
            None,
        )
