"""Which keys each packed token attends to.

Tokens are cut into blocks. A block reads only the nodes on its own tokens' paths, so the cost of
attention follows the depth of the tree and not the square of its size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from grouptune.model.tree import Run

BLOCK_QUERIES = 128
DECODE_BLOCK_QUERIES = 8
LONG_PATH = 192  # below this, a call for each block costs more than the keys it spares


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
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """Additive, [batch, 1, queries, keys]. All layers get the same tensor, so autograd keeps one."""
        if window not in self._masks:
            distance = self.distance
            if distance is None:
                depth = torch.arange(self.keys, dtype=torch.int32, device=like.device)
                distance = (depth[:, None] - depth)[None]
            unseen = distance < 0 if window is None else (distance < 0) | (distance >= window)
            self._masks[window] = like.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)[:, None]
        return self._masks[window]


@dataclass(frozen=True)
class Plan:
    blocks: Sequence[Block]
    key_nodes: Tensor  # the keys of all blocks, one block after another
    positions: Tensor  # [1, tokens]


def plan_runs(runs: Sequence[Run], device: torch.device, block_queries: int = BLOCK_QUERIES) -> Plan:
    """For the new nodes of `runs`, packed in order. Sorted sequences give the smallest blocks."""
    blocks, key_nodes = [], []
    for pieces in _merge((piece for run in runs for piece in _cut(run)), block_queries):
        if len(pieces) == 1 and pieces[0].start == 0:
            nodes = pieces[0].path
            blocks.append(Block(1, len(nodes), len(nodes), None))
        else:
            nodes = np.unique(np.concatenate([piece.path for piece in pieces]))
            distance = np.full((sum(map(_new_nodes, pieces)), len(nodes)), -1, dtype=np.int32)
            row = 0
            for piece in pieces:
                depth = np.arange(len(piece.path), dtype=np.int32)
                columns = np.searchsorted(nodes, piece.path)
                distance[row : row + _new_nodes(piece), columns] = depth[piece.start :, None] - depth
                row += _new_nodes(piece)
            blocks.append(Block(1, row, len(nodes), torch.from_numpy(distance)[None].to(device)))
        key_nodes.append(nodes)
    positions = np.concatenate([np.arange(run.start, len(run.path)) for run in runs])
    return Plan(
        blocks,
        torch.from_numpy(np.concatenate(key_nodes)).to(device),
        torch.from_numpy(positions)[None].to(device),
    )


def plan_leaves(runs: Sequence[Run], device: torch.device) -> Plan:
    """For a decode step, where each run has one new node: a single block, given by a table of paths."""
    nodes = np.concatenate([run.path for run in runs])
    if len(nodes) > max(LONG_PATH * len(runs), 3 * int(np.count_nonzero(np.bincount(nodes)))):
        return plan_runs(runs, device, DECODE_BLOCK_QUERIES)  # long shared prompts: read each one once
    table = np.empty((len(runs), max(len(run.path) for run in runs)), dtype=np.int64)
    for row, run in zip(table, runs, strict=True):
        row[: len(run.path)] = run.path
        row[len(run.path) :] = run.path[0]  # masked, but it must hold finite numbers
    positions = torch.tensor([run.start for run in runs], device=device)
    distance = positions[:, None, None] - torch.arange(table.shape[1], device=device)
    block = Block(len(runs), 1, table.shape[1], distance)
    return Plan([block], torch.from_numpy(table).flatten().to(device), positions[None])


def _new_nodes(run: Run) -> int:
    return len(run.path) - run.start


def _cut(run: Run) -> Iterator[Run]:
    start = run.start
    while start < len(run.path):
        # Pieces grow with depth, so that the keys copied for a long run stay linear in its length.
        end = start + max(BLOCK_QUERIES, start // 2) if start else len(run.path)
        yield Run(run.path[:end], start)
        start = end


def _merge(pieces: Iterator[Run], block_queries: int) -> Iterator[list[Run]]:
    block: list[Run] = []
    queries = 0
    for piece in pieces:
        if block and queries + _new_nodes(piece) > block_queries:
            yield block
            block, queries = [], 0
        block.append(piece)
        queries += _new_nodes(piece)
    yield block
