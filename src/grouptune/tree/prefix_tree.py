"""The prefix tree, which has one node for each distinct prefix of some token sequences."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from operator import eq
from typing import Self

import numpy as np
from numpy.typing import NDArray

ROOT = -1
EMPTY_SLOT, SPARE_SLOT = 0, 1  # slots for recurrent states: the first stays zero, and padding writes to the second


@dataclass(frozen=True)
class Run:
    """A run is a path from the tree's root, of which a forward pass must compute the nodes from depth `start` on."""

    path: NDArray[np.int64]
    start: int
    positions: NDArray[np.int64] | None = None  # [axes, depth], for a model whose positions are not the depths
    # Only for recurrent layers while sampling. A slot is a place in the cache for one state. Without a `source`, the
    # run starts at the root, or from a node that the same pass computes.
    source: int | None = None  # the slot that holds the state before the first new node
    slots: Mapping[int, int] = field(default_factory=dict)  # by node: the slot in which to keep a new node's state

    @property
    def new_count(self) -> int:
        return len(self.path) - self.start

    @property
    def is_step(self) -> bool:
        """Whether a decode step can compute this run: it has one new node, whose parent's state is not yet to come."""
        return self.new_count == 1 and (self.source is not None or not self.start or not self.slots)


def new_nodes(runs: Sequence[Run]) -> NDArray[np.int64]:
    """Return the nodes that a forward pass over `runs` computes, in the order of its tokens."""
    return np.concatenate([run.path[run.start :] for run in runs])


def new_positions(runs: Sequence[Run]) -> NDArray[np.int64]:
    """Return the position ids of a forward pass over `runs`, as [1, tokens] or [axes, 1, tokens]."""
    parts = [
        np.arange(run.start, len(run.path)) if run.positions is None else run.positions[:, run.start : len(run.path)]
        for run in runs
    ]
    return np.concatenate(parts, axis=-1)[..., None, :]


class PrefixTree:
    """Stores token sequences so that they share the nodes of a common prefix. A node's number is a KV cache row.

    A node lives while it has a child or is held: `extend` holds the node at which it ends, until `release`. Numbers are
    given out in pages. A page serves one unbranched piece of a path, so that a path's keys lie together in the cache,
    and is used again once all its nodes are gone.
    """

    def __init__(self, page_size: int = 64) -> None:
        self.page_size = page_size
        self.capacity = 0  # every node so far has had a number below this
        self._children: dict[tuple[int, int], int] = {}  # by parent and token
        self._edges: dict[int, tuple[int, int]] = {}  # each node's parent and token
        self._references = {ROOT: 1}  # each node's children and holds
        self._taken: set[int] = set()  # the nodes, and the reserved numbers
        self._taken_by_page = Counter[int]()
        self._free_pages: list[int] = []  # by their first numbers

    def __len__(self) -> int:
        return len(self._children)

    def __contains__(self, node: int) -> bool:
        return node in self._edges

    @property
    def rows_in_use(self) -> int:
        """The number of KV cache rows on the pages that are in use."""
        return self.capacity - self.page_size * len(self._free_pages)

    def rows_for(self, tokens: int) -> int:
        """Round a number of tokens up to whole pages, which gives the KV cache rows that they can take on one path."""
        return -(-tokens // self.page_size) * self.page_size

    def match(self, parent: int, tokens: Iterable[int]) -> list[int]:
        """Follow `tokens` down from the node `parent` for as long as the tree has them, and return those nodes."""
        nodes = []
        for token in tokens:
            if (child := self._children.get((parent, token))) is None:
                break
            nodes.append(parent := child)
        return nodes

    def extend(self, parent: int, tokens: Sequence[int], reserved: Sequence[int] = ()) -> tuple[list[int], int]:
        """Add `tokens` below the node `parent`, and return their nodes and the number of new ones, which come last.

        The caller's hold moves from `parent` to the last node. If there are `reserved` numbers, a new node for token i
        gets reserved[i], and the others are freed.
        """
        known = self.match(parent, tokens)
        fork = known[-1] if known else parent
        new = reserved[len(known) : len(tokens)] or self.reserve(fork, len(tokens) - len(known))
        for number in (*reserved[: len(known)], *reserved[len(tokens) :]):
            self._free(number)
        edges = list(zip([fork, *new], tokens[len(known) :], strict=False))
        self._children.update(zip(edges, new, strict=True))
        self._edges.update(zip(new, edges, strict=True))
        self._references.update(dict.fromkeys(new, 1))
        self._references[fork] += 1  # for its new child, or for the hold
        self.release(parent)
        return [*known, *new], len(new)

    def add_all(self, sequences: Iterable[Sequence[int]]) -> Self:
        """Add token sequences below the root, and return the tree."""
        for tokens in sequences:
            self.extend(ROOT, tokens)
        return self

    def hold(self, node: int) -> None:
        """Keep a node and its ancestors in the tree until the node is released."""
        self._references[node] += 1

    def release(self, node: int) -> None:
        """End one hold on a node, and remove the nodes on its path that nothing else needs."""
        while node != ROOT:
            self._references[node] -= 1
            if self._references[node]:
                return
            edge = self._edges.pop(node)
            del self._children[edge], self._references[node]
            self._free(node)
            node = edge[0]

    def reserve(self, after: int, count: int) -> list[int]:
        """Reserve node numbers for `count` tokens that are yet to be drawn, on the page of `after` if it has room."""
        numbers, size = list[int](), self.page_size
        while missing := count - len(numbers):
            piece = range(after + 1, after + 1 + min(missing, -(after + 1) % size))
            if not piece or not self._taken.isdisjoint(piece):  # the page is full, or the path forks here
                first = self._free_pages.pop() if self._free_pages else self.capacity
                self.capacity = max(self.capacity, first + size)
                piece = range(first, first + min(missing, size))
            self._taken.update(piece)
            self._taken_by_page[piece[0] // size] += len(piece)
            numbers += piece
            after = piece[-1]
        return numbers

    def _free(self, number: int) -> None:
        self._taken.remove(number)
        self._taken_by_page[page := number // self.page_size] -= 1
        if not self._taken_by_page[page]:
            self._free_pages.append(page * self.page_size)


def count_nodes(sequences: Iterable[Sequence[int]]) -> int:
    """Count the distinct non-empty prefixes of some token sequences, which is the size of their prefix tree."""
    ordered = sorted(map(tuple, sequences))  # each shares most with the one before it
    return sum(len(tokens) - common_length(earlier, tokens) for earlier, tokens in pairwise([(), *ordered]))


def common_length(left: Iterable[int], right: Iterable[int]) -> int:
    """Count the leading tokens that two sequences have in common."""
    return sum(takewhile(bool, map(eq, left, right)))
