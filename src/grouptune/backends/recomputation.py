"""Lets a backward pass rebuild a cheap tensor, so that the forward pass need not keep it.

A norm's or an activation's output follows from inputs that are kept anyway, and a cached activation can be read again.
Together they are a third to three quarters of what a transformer block would hold.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class _Recipe:
    """Describes how to compute a tensor from others, without holding any. With no `compute`, the tensor is saved."""

    compute: Callable[..., Tensor] | None = None
    inputs: Sequence["_Recipe"] = ()

    def build(self, kept: list[Tensor]) -> Tensor:
        """Compute the tensor again, taking the saved tensors that it needs from the front of `kept`."""
        return self.compute(*(part.build(kept) for part in self.inputs)) if self.compute else kept.pop(0)


def recomputable(output: Tensor, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Mark `output` as equal to `compute(*inputs)`, strides included, so that it need not be saved, and return it."""
    if output.requires_grad:
        recipes, kept = _recipes_of(inputs)
        vars(output)["recomputation"] = _Recipe(compute, recipes), kept, output._version
    return output


def is_recomputable(tensor: Tensor) -> bool:
    """Return whether a backward pass can rebuild this tensor, so that it need not be saved."""
    return _recipe_of(tensor)[0].compute is not None


def save_for_backward(ctx: Any, *tensors: Tensor) -> None:
    """Save tensors for a backward pass. For one that can be recomputed, save only what it is computed from."""
    ctx.recipes, kept = _recipes_of(tensors)
    ctx.save_for_backward(*kept)


def saved_tensors(ctx: Any) -> list[Tensor]:
    """Return the tensors given to `save_for_backward`, and rebuild those that were not kept."""
    kept = list(ctx.saved_tensors)
    return [recipe.build(kept) for recipe in ctx.recipes]


def _recipes_of(tensors: Sequence[Tensor]) -> tuple[list[_Recipe], list[Tensor]]:
    pairs = [_recipe_of(tensor) for tensor in tensors]
    return [recipe for recipe, _ in pairs], [tensor for _, kept in pairs for tensor in kept]


def _recipe_of(tensor: Tensor) -> tuple[_Recipe, list[Tensor]]:
    """Return how to rebuild a tensor, and the tensors that must be saved for that. A view is rebuilt from its base."""
    base = tensor if tensor._base is None else tensor._base
    recipe, kept, version = vars(base).get("recomputation", (None, None, None))
    if not recipe or version != base._version or tensor.dtype != base.dtype:  # the model may have changed it in place
        return _Recipe(), [tensor]
    if base is tensor:
        return recipe, kept
    view = partial(_view, tensor.shape, tensor.stride(), int(tensor.storage_offset() - base.storage_offset()))
    return _Recipe(view, [recipe]), kept


def _view(shape: Sequence[int], strides: Sequence[int], offset: int, base: Tensor) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)
