"""Captures a decode step on the CPU and repeats it without the model's Python code, as a CUDA graph would."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from grouptune.backends.cpu.attention import DecodePathPlan
from grouptune.backends.cpu.library import Argument, Library, observer
from grouptune.backends.protocol import DecodePlan, FastPath

ROWS_UNIT = 8  # the matrix products are no faster for fewer rows
MOST_ROWS = 128  # with more, Python's share of a step is small
ALLOCATIONS = {"empty", "empty_like", "new_empty"}
# These and the pointwise operations are all that a dense model needs. Any other, such as an expert's routing or a value
# that Python reads, may act differently at the next step, so the step is not captured.
REPEATABLE = {"to", "_to_copy", "type_as", "contiguous", "reshape", "cat", "stack", "copy_", "index_copy_"}
REPEATABLE |= {"masked_fill", "embedding", "linear", "addmm", "matmul", "mean", "layer_norm", "rms_norm", "dropout"}
REPEATABLE |= {"new_zeros"}
# The commonest operations, in a form that writes the result where it belongs.
WITH_OUT: dict[str, Callable[..., Tensor]] = {"add": torch.add, "mul": torch.mul}


class CpuCapture:
    """Records the kernel calls and PyTorch operations of a decode step, to repeat them on the same memory."""

    needs: Sequence[FastPath] = FastPath.CAPTURE, FastPath.ATTENTION
    bursts = outlives_caches = False
    break_even = 10

    def __init__(self, library: Library) -> None:
        self._library = library

    def padded_rows(self, rows: int) -> int | None:
        return -(-rows // ROWS_UNIT) * ROWS_UNIT if rows <= MOST_ROWS else None

    def plan_decoding(self, rows: int, longest_path: int) -> DecodePlan:
        return DecodePathPlan(self._library, rows, longest_path)

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        recorder = _Recorder()
        token = observer.set(recorder.note_kernel)
        try:
            with recorder:
                step()
        finally:
            observer.reset(token)
        return recorder.replay if recorder.is_repeatable else None


class _Pool:
    """Lends memory to a captured step's temporaries, and reuses each freed buffer to keep it in the CPU's cache."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def lend(self, like: Tensor) -> Tensor:
        """Return a tensor laid out as `like` is, whose memory goes back to the pool when it is freed."""
        size = like.untyped_storage().nbytes()
        buffer = self._free[size].pop() if self._free[size] else torch.empty(size, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        loan = buffer.numpy()  # the new tensor's storage holds this, for as long as any view of it lives
        weakref.finalize(loan, self._free[size].append, buffer)
        return _view_like(torch.from_numpy(loan), like)

    def owns(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() in self._buffers

    def lasting(self, tensor: Tensor) -> Tensor:
        """Return a view of the tensor's memory that a replay can hold without keeping the pool from reusing it."""
        buffer = self._buffers.get(tensor.untyped_storage().data_ptr())
        return tensor.detach() if buffer is None else _view_like(buffer, tensor)


def _view_like(buffer: Tensor, like: Tensor) -> Tensor:
    return buffer.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())


class _Recorder(TorchDispatchMode):
    """Records each operation of a decode step as a call on fixed memory, and notes whether all can be replayed."""

    def __init__(self) -> None:
        super().__init__()
        self.is_repeatable = True
        self._pool = _Pool()
        self._steps: list[Callable[[], object]] = []
        self._storages: list[torch.UntypedStorage] = []  # kept alive, because the recorded calls hold their addresses

    def replay(self) -> None:
        for step in self._steps:
            step()

    def note_kernel(self, call: Callable[[], object], arguments: Sequence[Argument]) -> None:
        self._steps.append(call)
        storages = (each.untyped_storage() for each in arguments if isinstance(each, Tensor))
        self._storages += [storage for storage in storages if not self._pool.owns(storage)]

    def __torch_dispatch__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        in_place = function._schema.is_mutable
        if not self.is_repeatable or (not in_place and _is_view(result, args)):
            return result
        is_known = name in ALLOCATIONS or name in REPEATABLE or torch.Tag.pointwise in function.tags
        if not is_known or not isinstance(result, Tensor):
            self.is_repeatable = False
            return result
        if not result.numel():
            return result
        if name in ALLOCATIONS:
            return self._pool.lend(result)
        args, kwargs = tree_map_only(Tensor, self._pool.lasting, (args, kwargs or {}))
        if in_place:
            self._steps.append(partial(function, *args, **kwargs or {}))
            return result
        lent = self._pool.lend(result).copy_(result)
        target = self._pool.lasting(lent)
        if name in WITH_OUT:
            self._steps.append(partial(WITH_OUT[name], *args, **kwargs or {}, out=target))
        else:
            self._steps.append(lambda: target.copy_(function(*args, **kwargs or {})))
        return lent


def _is_view(result: Any, args: Sequence[Any]) -> bool:
    """Return whether an operation's result shares its memory with its first argument."""
    pair = result[0] if isinstance(result, list | tuple) and result else result, args[0] if args else None
    places = [tensor.untyped_storage().data_ptr() for tensor in pair if isinstance(tensor, Tensor)]
    return len(places) == 2 and places[0] == places[1]
