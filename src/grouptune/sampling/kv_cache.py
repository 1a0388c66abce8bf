"""What the model has computed for each node of the sampler's prefix tree."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from torch import Tensor

from grouptune.backends.protocol import Backend

FIRST_CAPACITY = 4096  # nodes


@dataclass(frozen=True)
class _Writer:
    write: Callable[[Tensor], Tensor]


class KvCache:
    """Row n of every tensor belongs to node n: each layer's keys and values, and last the head's features.

    Keeping the features lets an answer that reaches a known node draw from it with no forward pass.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.capacity = 0
        self._tensors: list[Tensor] = []  # in the order in which a forward pass writes them

    @property
    def features(self) -> Tensor:
        return self._tensors[-1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def grow(self, nodes: int) -> None:
        """Make room for these and half as many more. The tensors move."""
        page = self._backend.page_size
        self.capacity = -(-max(FIRST_CAPACITY, nodes * 3 // 2) // page) * page
        for index, old in enumerate(self._tensors):
            self._tensors[index] = self._allocate(old)
            self._tensors[index][: len(old)] = old

    def free(self) -> None:
        """Drop the tensors. They come back at the same capacity."""
        self._tensors = []

    def writer(self, nodes: Tensor) -> _Writer:
        """The `NodeCache` of one forward pass, whose tokens are these nodes."""
        order = count()

        def write(values: Tensor) -> Tensor:
            if (index := next(order)) == len(self._tensors):  # the first pass reveals the shapes
                self._tensors.append(self._allocate(values))
            self._backend.scatter_rows(self._tensors[index], nodes, values)
            return self._tensors[index]

        return _Writer(write)

    def _allocate(self, like: Tensor) -> Tensor:
        return self._backend.allocate_cache((self.capacity, *like.shape[1:]), like.dtype)
