"""The CPU's counterpart of a CUDA graph: a pass is recorded once, and repeated without the model's Python code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from grouptune.model.native.library import kernels

ALLOCATIONS = {"empty", "empty_like", "new_empty"}
# With the pointwise ones, all that a dense model needs. Experts, a value read by Python or the portable attention
# bring others, and may take another course at the next pass.
PLAIN = {"to", "_to_copy", "type_as", "contiguous", "reshape", "cat", "stack", "copy_", "index_copy_", "masked_fill"}
PLAIN |= {"embedding", "linear", "_linear_pointwise", "matmul", "mean", "layer_norm", "rms_norm", "dropout"}


class Recording(TorchDispatchMode):
    """It keeps every tensor of the pass, so a repeat finds its inputs and leaves its outputs in the same places."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        self.is_repeatable = True
        self._kept: list[object] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        library = kernels()
        functions = {name: own for name, own in vars(library).items() if getattr(own, "argtypes", None)}
        vars(library).update({name: partial(self._kernel, own) for name, own in functions.items()})
        try:
            with self:
                yield
        finally:
            vars(library).update(functions)

    def repeat(self) -> None:
        for step in self.steps:
            step()

    def _kernel(self, function: Callable[..., object], *arguments: object) -> None:
        self.steps.append(partial(function, *arguments))
        function(*arguments)

    def __torch_dispatch__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call, name = partial(function, *args, **kwargs or {}), function.overloadpacket.__name__
        result = call()
        self._kept.append((args, result))
        if name in ALLOCATIONS or (not function._schema.is_mutable and _is_view(result, args)):
            return result
        self.is_repeatable &= isinstance(result, Tensor) and (name in PLAIN or torch.Tag.pointwise in function.tags)
        self.steps.append(call if function._schema.is_mutable else lambda: result.copy_(call()))
        return result


def _is_view(result: Any, args: Sequence[Any]) -> bool:
    """By its memory, because `to` and `reshape` may or may not copy."""
    pair = result[0] if isinstance(result, list | tuple) and result else result, args[0] if args else None
    places = [tensor.untyped_storage().data_ptr() for tensor in pair if isinstance(tensor, Tensor)]
    return len(places) == 2 and places[0] == places[1]
