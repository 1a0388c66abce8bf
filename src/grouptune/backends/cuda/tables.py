"""Works out which blocks of keys each tile of queries reads, as the arrays that the attention kernels take."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouptune.tree.listing import KeyListing


class TileLayout(NamedTuple):
    """Holds the sizes that shape attention's tables, apart from the tree's. Most layers of a model share one."""

    ratio: int  # query heads for each key head
    rows: int  # in a tile
    block: int  # keys in a block
    window: int | None


class Tables(NamedTuple):
    """Holds the arrays that tell the attention kernels which keys each tile of queries reads."""

    keys: NDArray[np.int32]  # [blocks, 4, block]: the listing. No query sees its padding
    tiles: NDArray[np.int32]  # [tiles, 4]: the first and end row, and the first and end index in `blocks`
    blocks: NDArray[np.int32]
    spans: NDArray[np.int32]  # [blocks, 2]: the first and end row of the tiles that read each


def even_cuts(listing: KeyListing, layout: TileLayout) -> NDArray[np.int64]:
    """Return the borders that cut the query rows into full tiles, from 0 to the number of rows."""
    rows = len(listing.query_depths) * layout.ratio
    return np.append(np.arange(0, rows, layout.rows), rows)


def cuts_between_groups(listing: KeyListing, layout: TileLayout) -> NDArray[np.int64]:
    """Cut the query rows into tiles where neighbouring sequences share least, and return the borders."""
    most, count = layout.rows // layout.ratio, len(listing.shared)
    if not most:
        return even_cuts(listing, layout)
    cuts, shared = [0], listing.shared.tolist()
    while cuts[-1] + most < count:
        too_near = cuts[-2] + most if len(cuts) > 1 else 0  # two tiles in a row must not fit in one
        cuts.append(min(range(cuts[-1] + most, too_near, -1), key=shared.__getitem__))
    return np.array([*cuts, count]) * layout.ratio


def most_tiles(queries: int, layout: TileLayout) -> int:
    """Return an upper bound on the number of tiles that `cuts_between_groups` makes for this many queries."""
    most = layout.rows // layout.ratio
    return 2 * (queries // (most + 1)) + 1 if most else -(-queries * layout.ratio // layout.rows)


def make_tables(listing: KeyListing, layout: TileLayout, cuts: NDArray[np.int64]) -> Tables:
    """Work out which blocks of keys each tile of queries reads. `cuts` are the borders between the tiles."""
    starts = np.arange(0, listing.keys.shape[1], layout.block)
    _, depths, first_queries, end_queries = listing.keys
    first_row = np.minimum.reduceat(first_queries, starts) * layout.ratio
    end_row = np.maximum.reduceat(end_queries, starts) * layout.ratio
    is_read = (first_row < cuts[1:, None]) & (cuts[:-1, None] < end_row)  # [tiles, blocks]
    if layout.window is not None:
        shallowest = np.minimum.reduceat(listing.query_depths.repeat(layout.ratio), cuts[:-1])
        is_read &= shallowest[:, None] - np.maximum.reduceat(depths, starts) < layout.window

    ends = is_read.sum(1).cumsum()
    tiles = np.stack([cuts[:-1], cuts[1:], ends - is_read.sum(1), ends], axis=1)
    spans = np.stack([cuts[is_read.argmax(0)], cuts[len(is_read) - is_read[::-1].argmax(0)]], axis=1)
    keys = np.pad(listing.keys, ((0, 0), (0, -listing.keys.shape[1] % layout.block)))
    keys = keys.reshape(4, -1, layout.block).swapaxes(0, 1)
    return Tables(*(np.ascontiguousarray(part, dtype=np.int32) for part in (keys, tiles, is_read.nonzero()[1], spans)))
