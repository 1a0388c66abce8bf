"""Computes a linear layer and its LoRA adapter as matrix products, of which the forward one can be skipped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grouptune.backends.gradients import gradient_of, takes_gradient_in_place
from grouptune.backends.recomputation import save_for_backward, saved_tensors
from grouptune.backends.reference.int8 import Int8Weight

Update = tuple[Tensor, Tensor]  # the two thin factors of a second product, which is added before the first is rounded


class Lora(NamedTuple):
    """Describes what a LoRA adapter adds to a linear layer's output: scale x inputs down^T up^T."""

    down: Tensor
    up: Tensor
    scale: float
    dropped: Tensor | None = None  # with dropout, the adapter's own version of the inputs


class TorchProducts:
    """Computes a linear layer's output and its two gradients in PyTorch. A backend may override any of them."""

    def adapted(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, lora: Lora | None) -> Tensor:
        """Return the output of a linear layer with an optional LoRA adapter."""
        return self.forward(inputs, weight, bias, lora and (self.hidden(inputs, lora), lora.up))

    def hidden(self, inputs: Tensor, lora: Lora) -> Tensor:
        """Return the scaled values between a LoRA adapter's two matrices, as [tokens, rank]."""
        own = inputs if lora.dropped is None else lora.dropped
        return self.forward(own.reshape(-1, own.shape[-1]), lora.down, None) * lora.scale

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, update: Update | None = None) -> Tensor:
        """Return inputs weight^T + hidden up^T + bias, where `update` is (hidden, up)."""
        if update is None:
            return F.linear(inputs, weight, bias)
        added, flat = F.linear(*update), inputs.reshape(-1, weight.shape[1])
        summed = added + F.linear(flat, weight, None) if isinstance(weight, Int8Weight) else added.addmm(flat, weight.T)
        outputs = summed.view(*inputs.shape[:-1], len(weight))
        return outputs if bias is None else outputs + bias  # adding it to the update would round that away

    def input_gradient(self, upstream: Tensor, weight: Tensor, update: Update | None = None) -> Tensor:
        """Return upstream weight + hidden down, where `update` is (hidden, down): the gradient of a layer's inputs."""
        gradient = weight.transposed_product(upstream) if isinstance(weight, Int8Weight) else upstream @ weight
        return gradient if update is None else gradient.addmm_(*update)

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
    """Gives autograd a linear layer that can skip a known output, and adds its weights' gradients in place.

    The last arguments are the fields of a `Lora`, if the layer has one.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        known: Callable[[], Tensor] | None,
        products: TorchProducts,
        *adapter: Any,
    ) -> Tensor:
        ctx.weight, ctx.products = weight, products  # the weight itself: a saved copy would not have its `.grad`
        saved, update, ctx.lora = [inputs] * ctx.needs_input_grad[1], None, None
        if adapter:
            lora = Lora(*adapter)
            update = products.hidden(inputs, lora), lora.up
            saved += [inputs if lora.dropped is None else lora.dropped, update[0]]
            ctx.lora, ctx.has_dropout = lora._replace(dropped=None), lora.dropped is not None
        save_for_backward(ctx, *saved)
        outputs = known() if known else products.forward(inputs, weight, bias, update)
        return outputs.detach()  # autograd would not let the model change a view in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        products, weight, lora = ctx.products, ctx.weight, ctx.lora
        needs_inputs, needs_weight, needs_bias, _, _, *adapter_needs = ctx.needs_input_grad
        flat, shape = upstream.reshape(-1, upstream.shape[-1]).contiguous(), (*upstream.shape[:-1], weight.shape[1])
        saved = [each.reshape(-1, each.shape[-1]) for each in saved_tensors(ctx)]
        update, adapter_gradients = None, []
        if lora:
            needs_down, needs_up, _, needs_dropped = adapter_needs
            hidden_gradient = products.input_gradient(flat, lora.up).mul_(lora.scale)
            update = None if ctx.has_dropout else (hidden_gradient, lora.down)
            adapter_gradients = [
                products.accumulate(lora.down, hidden_gradient, saved[-2]) if needs_down else None,
                products.accumulate(lora.up, flat, saved[-1]) if needs_up else None,
                None,
                products.input_gradient(hidden_gradient, lora.down).view(shape) if needs_dropped else None,
            ]
        return (
            products.input_gradient(flat, weight, update).view(shape) if needs_inputs else None,
            products.accumulate(weight, flat, saved[0]) if needs_weight else None,
            flat.sum(0) if needs_bias else None,
            None,
            None,
            *adapter_gradients,
        )
