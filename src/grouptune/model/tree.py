"""The prefix tree: one node for each distinct (prefix, token) pair."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ROOT = -1


@dataclass(frozen=True)
class Run:
    """A path from the root whose nodes from depth `start` on are yet to be computed."""

    path: NDArray[np.int64]
    start: int
    positions: NDArray[np.int64] | None = None  # [axes, depth], for a model whose positions are not the depths


class PrefixTree:
    """Numbers its nodes from 0, so that a node is also a row of a tensor. Released numbers are used again."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []  # node -> (parent, token)
        self._holders: list[int] = []  # node -> number of paths through it
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._children)

    def extend(self, parent: int, tokens: Iterable[int]) -> tuple[list[int], int]:
        """Follow and hold `tokens` below `parent`. Returns their nodes, and how many of the last are new."""
        before = len(self)
        nodes = []
        for token in tokens:
            edge = (parent, token)
            node = self._children.get(edge)
            parent = self._add(edge) if node is None else node
            self._holders[parent] += 1
            nodes.append(parent)
        return nodes, len(self) - before

    def release(self, path: Sequence[int]) -> None:
        """Let go of a whole path, and drop the nodes that no other path holds."""
        for node in reversed(path):
            self._holders[node] -= 1
            if not self._holders[node]:
                del self._children[self._edges[node]]
                self._free.append(node)

    def _add(self, edge: tuple[int, int]) -> int:
        if self._free:
            node = self._free.pop()
            self._edges[node] = edge
        else:
            node = len(self._edges)
            self._edges.append(edge)
            self._holders.append(0)
        self._children[edge] = node
        return node


def count_nodes(sequences: Iterable[Sequence[int]]) -> int:
    tree = PrefixTree()
    for tokens in sequences:
        tree.extend(ROOT, tokens)
    return len(tree)
