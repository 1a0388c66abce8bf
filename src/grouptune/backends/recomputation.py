"""Lets a backward pass rebuild a cheap tensor, so that the forward pass need not keep it.

A norm's or an activation's output follows from inputs that are kept anyway, and a cached activation can be read again.
Together they are a third to two thirds of what a transformer block would hold.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class _Recipe:
    """Makes a tensor from others, without holding any. With no `compute`, the tensor itself is kept."""

    compute: Callable[..., Tensor] | None = None
    inputs: Sequence["_Recipe"] = ()

    def build(self, kept: list[Tensor]) -> Tensor:
        """Takes the tensors that it needs from the front of `kept`."""
        return self.compute(*(part.build(kept) for part in self.inputs)) if self.compute else kept.pop(0)


def recomputable(output: Tensor, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Note on `output` that `compute(*inputs)` gives it again, and return it."""
    if output.requires_grad:
        recipes, kept = _recipes_of(inputs)
        vars(output)["recomputation"] = _Recipe(compute, recipes), kept, output._version
    return output


def save_for_backward(ctx: Any, *tensors: Tensor) -> None:
    """As `ctx.save_for_backward`. For a recomputable tensor, it keeps only what that is made from."""
    ctx.recipes, kept = _recipes_of(tensors)
    ctx.save_for_backward(*kept)


def saved_tensors(ctx: Any) -> list[Tensor]:
    kept = list(ctx.saved_tensors)
    return [recipe.build(kept) for recipe in ctx.recipes]


def _recipes_of(tensors: Sequence[Tensor]) -> tuple[list[_Recipe], list[Tensor]]:
    recipes, kept = [], []
    for tensor in tensors:
        recipe, parts, version = vars(tensor).get("recomputation", (None, None, None))
        is_current = recipe and version == tensor._version  # or the model has changed it in place since
        recipes.append(recipe if is_current else _Recipe())
        kept += parts if is_current else [tensor]
    return recipes, kept
