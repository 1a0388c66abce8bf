"""Which keys each packed token attends to.

Tokens are cut into blocks. A block reads only the nodes on its own tokens' paths, so the cost of
attention follows the depth of the tree and not the square of its size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.model.tree import Run

BLOCK_QUERIES = 128


class KeyValueStore(Protocol):
    def exchange(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a layer's new keys and values, and return those of all nodes: [nodes, heads, size] each."""


@dataclass(frozen=True)
class Block:
    """One call of the attention kernel: `batch` lists of `keys` nodes, each read by `queries` tokens."""

    batch: int
    queries: int
    keys: int
    # [batch, queries, keys]: how far up the query's path the key is, negative if it is not on it.
    # None for a plain chain from the root, which needs no mask.
    distance: Tensor | None
    _masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, like: Tensor, repeats: int = 1) -> Tensor:
        """Additive, [batch, 1, repeats x queries, keys]. All layers get the same tensor, so autograd keeps one."""
        if (key := (window, repeats)) not in self._masks:
            distance = self.distance
            if distance is None:
                depth = torch.arange(self.keys, dtype=torch.int32, device=like.device)
                distance = (depth[:, None] - depth)[None]
            unseen = distance < 0 if window is None else (distance < 0) | (distance >= window)
            mask = like.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
            self._masks[key] = mask.repeat(1, repeats, 1)[:, None]
        return self._masks[key]


@dataclass(frozen=True)
class Plan:
    blocks: Sequence[Block]
    key_nodes: Tensor  # the keys of all blocks, one block after another
    positions: Tensor  # [1, tokens], or [axes, 1, tokens]


class Kernel(Protocol):
    """A plan that does the attention itself, in one call."""

    positions: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **scores: Any) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""


def plan_runs(runs: Sequence[Run], device: torch.device) -> Plan:
    """For the new nodes of `runs`, packed in order. Sorted sequences give the smallest blocks."""
    if all(_new_nodes(run) == 1 for run in runs):
        parts = list(_decode_blocks(runs, device))
    else:
        parts = [_block([pieces], device) for pieces in _merge(piece for run in runs for piece in _cut(run))]
    key_nodes = np.concatenate([nodes for _, nodes in parts])
    return Plan([block for block, _ in parts], torch.from_numpy(key_nodes).to(device), packed_positions(runs, device))


def packed_positions(runs: Sequence[Run], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([_positions(run) for run in runs], axis=-1)).unsqueeze(-2).to(device)


def _decode_blocks(runs: Sequence[Run], device: torch.device) -> Iterator[tuple[Block, NDArray[np.int64]]]:
    """One batched call for a decode step. Neighbours are bundled, so they read their prompt once."""
    nodes = np.concatenate([run.path for run in runs])
    width = 4 if len(nodes) > 2 * np.count_nonzero(np.bincount(nodes)) else 2
    whole = len(runs) - len(runs) % width
    if whole:
        yield _block([runs[start : start + width] for start in range(0, whole, width)], device)
    if whole < len(runs):
        yield _block([runs[whole:]], device)


def _block(bundles: Sequence[Sequence[Run]], device: torch.device) -> tuple[Block, NDArray[np.int64]]:
    """A block and its keys. Every bundle has the same number of new nodes."""
    first, queries = bundles[0][0], sum(map(_new_nodes, bundles[0]))
    if len(bundles) == len(bundles[0]) == 1 and first.start == 0:
        return Block(1, queries, queries, None), first.path

    unions = [np.unique(np.concatenate([run.path for run in bundle])) for bundle in bundles]
    keys = np.full((len(bundles), max(map(len, unions))), first.path[0])  # padding must hold finite numbers
    distance = np.full((len(bundles), queries, keys.shape[1]), -1, dtype=np.int32)
    for index, (bundle, nodes) in enumerate(zip(bundles, unions, strict=True)):
        keys[index, : len(nodes)] = nodes
        row = 0
        for run in bundle:
            depth = np.arange(len(run.path), dtype=np.int32)
            rows = distance[index, row : row + _new_nodes(run)]
            rows[:, np.searchsorted(nodes, run.path)] = depth[run.start :, None] - depth
            row += _new_nodes(run)
    return Block(len(bundles), queries, keys.shape[1], torch.from_numpy(distance).to(device)), keys.ravel()


def _positions(run: Run) -> NDArray[np.int64]:
    return np.arange(run.start, len(run.path)) if run.positions is None else run.positions[:, run.start : len(run.path)]


def _new_nodes(run: Run) -> int:
    return len(run.path) - run.start


def _cut(run: Run) -> Iterator[Run]:
    start = run.start
    while start < len(run.path):
        # Pieces grow with depth, so that the keys copied for a long run stay linear in its length.
        end = start + max(BLOCK_QUERIES, start // 2) if start else len(run.path)
        yield Run(run.path[:end], start)
        start = end


def _merge(pieces: Iterator[Run]) -> Iterator[list[Run]]:
    block: list[Run] = []
    queries = 0
    for piece in pieces:
        if block and queries + _new_nodes(piece) > BLOCK_QUERIES:
            yield block
            block, queries = [], 0
        block.append(piece)
        queries += _new_nodes(piece)
    yield block
