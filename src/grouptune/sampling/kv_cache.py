"""What the model has computed for each node of the sampler's prefix tree."""

from torch import Tensor

from grouptune.backends.protocol import Backend

FIRST_CAPACITY = 4096  # nodes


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

    def write(self, index: int, nodes: Tensor, values: Tensor) -> Tensor:
        """Put the rows of these nodes into the tensor with this index, and return that whole."""
        if index == len(self._tensors):  # the first pass reveals the shapes
            self._tensors.append(self._allocate(values))
        self._backend.scatter_rows(self._tensors[index], nodes, values)
        return self._tensors[index]

    def _allocate(self, like: Tensor) -> Tensor:
        return self._backend.allocate_cache((self.capacity, *like.shape[1:]), like.dtype)


class CacheWriter:
    """The `NodeCache` of one forward pass, whose tokens are `nodes`."""

    def __init__(self, cache: KvCache, nodes: Tensor) -> None:
        self._cache, self._nodes, self._written = cache, nodes, 0

    def write(self, values: Tensor) -> Tensor:
        self._written += 1
        return self._cache.write(self._written - 1, self._nodes, values)
