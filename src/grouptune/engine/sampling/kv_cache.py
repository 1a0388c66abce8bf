"""Stores what the model has computed for the nodes of the sampler's prefix tree."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from grouptune.backends.backend import Backend

FIRST_NODES, FIRST_SLOTS = 4096, 8


class RowCache:
    """Owns cache tensors that have the same number of rows and grow together. A pass asks for them in a fixed order."""

    def __init__(self, backend: Backend, least_capacity: int) -> None:
        self._backend, self._least_capacity = backend, least_capacity
        self.capacity = self.limit = 0  # in rows
        self.tensors: list[Tensor] = []

    @property
    def peak_row_bytes(self) -> int:
        """The bytes that one row costs at the peak of a resize, when the largest tensor exists twice."""
        sizes = [tensor.shape[1:].numel() * tensor.itemsize for tensor in self.tensors]
        return sum(sizes) + max(sizes, default=0)

    def set_limit(self, rows: int) -> None:
        """Set a soft limit on the cache's rows: beyond it, the cache grows only as needed, with nothing to spare."""
        self.limit, self.capacity = rows, min(self.capacity, rows)

    def reserve(self, rows: int) -> bool:
        """Make room for this many rows, with some to spare within the limit, and tell whether the tensors moved."""
        if rows > self.capacity:
            self.capacity = max(rows, min(self.limit, max(self._least_capacity, rows * 3 // 2)))
        return self._resize(self.capacity)

    def free(self) -> None:
        """Give the cache's memory back to the device. `reserve` takes it again at the same capacity."""
        self._resize(0)

    def tensor(self, index: int, row_shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return one of the cache's tensors, allocating it if this is the first pass to ask for it."""
        if index == len(self.tensors):
            self.tensors.append(self._backend.runtime.allocate_cache((self.capacity, *row_shape), dtype))
        return self.tensors[index]

    def _resize(self, rows: int) -> bool:
        stale = [index for index, tensor in enumerate(self.tensors) if len(tensor) != rows]
        for index in stale:  # one at a time, so that the old and the new are not both held whole
            self.tensors[index] = self._backend.runtime.resize_cache(self.tensors[index], rows)
        return bool(stale)


class KvCache:
    """Owns the sampler's cached keys, values and recurrent states.

    Row n of `by_node` belongs to node n: each layer's keys and values, and last the features that the head reads. With
    those, an answer that reaches a known node draws from it without a forward pass. Recurrent states are too large to
    keep for each node, and are in `by_slot`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.by_node, self.by_slot = RowCache(backend, FIRST_NODES), RowCache(backend, FIRST_SLOTS)

    @property
    def features(self) -> Tensor:
        return self.by_node.tensors[-1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.by_node.tensors, *self.by_slot.tensors))

    def reserve(self, nodes: int, slots: int) -> bool:
        """Make room for this many nodes and recurrent states, and tell whether any tensor has moved."""
        return self.by_node.reserve(nodes) | self.by_slot.reserve(slots)

    def free(self) -> None:
        self.by_node.free()
        self.by_slot.free()


class CacheWriter:
    """Gives the layers of one forward pass their tensors in the KV cache, and writes the new nodes' rows there."""

    def __init__(self, cache: KvCache, nodes: Tensor) -> None:
        self._cache, self._nodes = cache, nodes
        self._node_tensors, self._slot_tensors = count(), count()

    def write(self, values: Tensor) -> Tensor:
        tensor = self._cache.by_node.tensor(next(self._node_tensors), values.shape[1:], values.dtype)
        self._cache.backend.kernels.scatter_rows(tensor, self._nodes, values)
        return tensor

    def states(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._cache.by_slot.tensor(next(self._slot_tensors), shape, dtype)
