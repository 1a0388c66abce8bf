"""The prefix tree: one node for each distinct (prefix, token) pair."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

ROOT = -1
EMPTY_SLOT, SPARE_SLOT = 0, 1  # of recurrent states: one that stays zeros, and one that padding writes


@dataclass(frozen=True)
class Run:
    """A path from the root whose nodes from depth `start` on are yet to be computed."""

    path: NDArray[np.int64]
    start: int
    positions: NDArray[np.int64] | None = None  # [axes, depth], for a model whose positions are not the depths
    # For recurrent layers in the sampler. Without a `source`, the run starts at the root or within its pass.
    source: int | None = None  # the slot with the state above the run
    slots: Mapping[int, int] = field(default_factory=dict)  # by node: where the states of new nodes are to be kept

    @property
    def new_count(self) -> int:
        return len(self.path) - self.start

    @property
    def is_step(self) -> bool:
        """True for one new node that needs no state from its own pass."""
        return self.new_count == 1 and (self.source is not None or not self.start or not self.slots)


def new_nodes(runs: Sequence[Run]) -> NDArray[np.int64]:
    """The nodes that a forward pass over `runs` computes, in the order of its tokens."""
    return np.concatenate([run.path[run.start :] for run in runs])


def new_positions(runs: Sequence[Run]) -> NDArray[np.int64]:
    """The position ids of those nodes: [1, tokens], or [axes, 1, tokens]."""
    parts = [
        np.arange(run.start, len(run.path)) if run.positions is None else run.positions[:, run.start : len(run.path)]
        for run in runs
    ]
    return np.concatenate(parts, axis=-1)[..., None, :]


class PrefixTree:
    """Numbers its nodes from 0, so that a node is also a row of a tensor, such as the KV cache.

    Numbers are given out in pages. A page holds an unbranched piece of a path, so that a path's keys lie together. A
    page whose nodes are all gone is used again.
    """

    def __init__(self, page_size: int = 1) -> None:
        self._page_size = page_size
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}  # node -> (parent, token)
        self._holders: dict[int, int] = {}  # node -> number of paths through it
        self._taken: set[int] = set()  # the nodes, and the reserved numbers
        self._page_counts = Counter[int]()  # of those, by page
        self._free_pages: list[int] = []  # by their first nodes
        self.capacity = 0  # every node so far has had a number below this

    def __len__(self) -> int:
        return len(self._children)

    def extend(self, parent: int, tokens: Iterable[int]) -> tuple[list[int], int]:
        """Follow and hold `tokens` below `parent`. Returns their nodes, and how many of the last are new."""
        before = len(self)
        nodes = []
        for token in tokens:
            edge = (parent, token)
            node = self._children.get(edge)
            parent = self._add(edge, self._take_after(parent)) if node is None else node
            self._holders[parent] += 1
            nodes.append(parent)
        return nodes, len(self) - before

    def release(self, path: Sequence[int]) -> None:
        """Let go of a whole path, and drop the nodes that no other path holds."""
        for node in reversed(path):
            self._holders[node] -= 1
            if not self._holders[node]:
                del self._children[self._edges.pop(node)]
                self._give_back(node)

    def reserve(self, parent: int, count: int) -> list[int]:
        """Numbers for a chain of nodes below `parent` whose tokens are not known yet. `settle` must follow."""
        return list(accumulate(range(count), lambda node, _: self._take_after(node), initial=parent))[1:]

    def settle(self, parent: int, tokens: Sequence[int], reserved: Sequence[int]) -> list[int]:
        """As `extend`, with the `reserved` numbers for new nodes. Those that are left over are given back."""
        nodes = []
        for token, number in zip(tokens, reserved, strict=False):
            parent = self._children.get(edge := (parent, token), number)
            if parent == number:
                self._add(edge, number)
            self._holders[parent] += 1
            nodes.append(parent)
        for number in set(reserved) - set(nodes):
            self._give_back(number)
        return nodes

    def new_page(self) -> int:
        """Take a page out of use, and return its first node."""
        if self._free_pages:
            return self._free_pages.pop()
        self.capacity += self._page_size
        return self.capacity - self._page_size

    def _add(self, edge: tuple[int, int], node: int) -> int:
        self._children[edge], self._edges[node], self._holders[node] = node, edge, 0
        return node

    def _take_after(self, parent: int) -> int:
        node = parent + 1
        if node % self._page_size == 0 or node in self._taken:  # the parent is the root, ends a page, or has a child
            node = self.new_page()
        self._taken.add(node)
        self._page_counts[node // self._page_size] += 1
        return node

    def _give_back(self, node: int) -> None:
        self._taken.remove(node)
        self._page_counts[page := node // self._page_size] -= 1
        if not self._page_counts[page]:
            self._free_pages.append(page * self._page_size)


def count_nodes(sequences: Iterable[Sequence[int]]) -> int:
    """The number of distinct non-empty prefixes of these sequences."""
    tree = PrefixTree()
    for tokens in sequences:
        tree.extend(ROOT, tokens)
    return len(tree)
