"""Works out which keys each packed token attends to, for a kernel that takes dense blocks and a mask.

Tokens are cut into blocks. A block reads only the nodes on its own tokens' paths, so the cost of
attention follows the depth of the tree and not the square of its size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grouptune.tree.packing import batched
from grouptune.tree.prefix_tree import Run

BLOCK_QUERIES = 128


@dataclass(frozen=True, eq=False)
class Block:
    """Describes one call of an attention kernel: for each batch entry, some consecutive queries and their keys."""

    key_nodes: NDArray[np.int64]  # [batch, keys]
    queries: int
    # [batch, queries, keys]: how far up the query's path the key is, negative if it is not on it.
    # None for a plain chain from the root, which needs no mask.
    distance: NDArray[np.int32] | None

    @property
    def batch(self) -> int:
        return len(self.key_nodes)

    @property
    def keys(self) -> int:
        return self.key_nodes.shape[1]


def plan_blocks(runs: Sequence[Run]) -> list[Block]:
    """Cut the new nodes of `runs` into blocks for the attention kernel. Sorted sequences give the smallest blocks."""
    if all(run.new_count == 1 for run in runs):
        return list(_decode_blocks(runs))
    pieces = (piece for run in runs for piece in _cut(run))
    bundles = batched(pieces, lambda piece: piece.new_count, lambda _, queries: queries <= BLOCK_QUERIES)
    return [_block([bundle]) for bundle in bundles]


def _decode_blocks(runs: Sequence[Run]) -> Iterator[Block]:
    """Plan a decode step's attention as batched calls, in which 2 or 4 neighbouring sequences share their keys."""
    nodes = np.concatenate([run.path for run in runs])
    width = 4 if len(nodes) > 2 * np.count_nonzero(np.bincount(nodes)) else 2
    whole = len(runs) - len(runs) % width
    if whole:
        yield _block([runs[start : start + width] for start in range(0, whole, width)])
    if whole < len(runs):
        yield _block([runs[whole:]])


def _block(bundles: Sequence[Sequence[Run]]) -> Block:
    """Build an attention block with a batch entry for each bundle of runs. Each bundle must have as many queries."""
    first, queries = bundles[0][0], sum(run.new_count for run in bundles[0])
    if len(bundles) == len(bundles[0]) == 1 and first.start == 0:
        return Block(first.path[None], queries, None)

    unions = [np.unique(np.concatenate([run.path for run in bundle])) for bundle in bundles]
    keys = np.full((len(bundles), max(map(len, unions))), first.path[0])  # padding must hold finite numbers
    distance = np.full((len(bundles), queries, keys.shape[1]), -1, dtype=np.int32)
    for index, (bundle, nodes) in enumerate(zip(bundles, unions, strict=True)):
        keys[index, : len(nodes)] = nodes
        row = 0
        for run in bundle:
            depth = np.arange(len(run.path), dtype=np.int32)
            rows = distance[index, row : row + run.new_count]
            rows[:, np.searchsorted(nodes, run.path)] = depth[run.start :, None] - depth
            row += run.new_count
    return Block(keys, queries, distance)


def _cut(run: Run) -> Iterator[Run]:
    start = run.start
    while start < len(run.path):
        # Pieces grow with depth, so that the keys copied for a long run stay linear in its length.
        end = start + max(BLOCK_QUERIES, start // 2) if start else len(run.path)
        yield Run(run.path[:end], start)
        start = end
