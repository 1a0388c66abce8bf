"""What the model has computed for the nodes of the sampler's prefix tree."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from grouptune.backends.protocol import Backend

FIRST_NODES, FIRST_SLOTS = 4096, 8


class RowCache:
    """Tensors with the same number of rows, in the order in which a forward pass asks for them."""

    def __init__(self, backend: Backend, least_capacity: int) -> None:
        self._backend, self._least_capacity = backend, least_capacity
        self.capacity = 0
        self.tensors: list[Tensor] = []

    @property
    def row_bytes(self) -> int:
        return sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in self.tensors)

    def reserve(self, rows: int) -> bool:
        """Make room for these, and if it must grow, for half as many more. Returns whether the tensors have moved."""
        if rows > self.capacity:
            self.capacity = max(self._least_capacity, rows * 3 // 2)
        return self._resize(self.capacity)

    def free(self) -> None:
        """Give the memory back. `reserve` takes it again at the same capacity."""
        self._resize(0)

    def tensor(self, index: int, row_shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if index == len(self.tensors):  # the first pass reveals the shapes
            self.tensors.append(self._backend.allocate_cache((self.capacity, *row_shape), dtype))
        return self.tensors[index]

    def _resize(self, rows: int) -> bool:
        stale = [index for index, tensor in enumerate(self.tensors) if len(tensor) != rows]
        for index in stale:  # one at a time, so that the old and the new are not both held whole
            self.tensors[index] = self._backend.resize_cache(self.tensors[index], rows)
        return bool(stale)


class KvCache:
    """Row n of `by_node` belongs to node n: each layer's keys and values, and last the head's features.

    Keeping the features lets an answer that reaches a known node draw from it with no forward pass. A recurrent
    layer's states are too large to keep for each node, and are in `by_slot`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.by_node, self.by_slot = RowCache(backend, FIRST_NODES), RowCache(backend, FIRST_SLOTS)

    @property
    def features(self) -> Tensor:
        return self.by_node.tensors[-1]

    @property
    def nbytes(self) -> int:
        return sum(part.capacity * part.row_bytes for part in (self.by_node, self.by_slot))

    def reserve(self, nodes: int, slots: int) -> bool:
        """Returns whether any tensor has moved."""
        return self.by_node.reserve(nodes) | self.by_slot.reserve(slots)

    def free(self) -> None:
        self.by_node.free()
        self.by_slot.free()


class CacheWriter:
    """The `NodeCache` of one forward pass, whose tokens are `nodes`."""

    def __init__(self, cache: KvCache, nodes: Tensor) -> None:
        self._cache, self._nodes = cache, nodes
        self._node_tensors, self._slot_tensors = count(), count()

    def write(self, values: Tensor) -> Tensor:
        tensor = self._cache.by_node.tensor(next(self._node_tensors), values.shape[1:], values.dtype)
        self._cache.backend.scatter_rows(tensor, self._nodes, values)
        return tensor

    def states(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._cache.by_slot.tensor(next(self._slot_tensors), shape, dtype)
