"""A script's pairs -> rows with one marked answer each, in the order in which TRL's KTO takes them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grouptune.core.episodes import Row
from grouptune.data.layouts.columns import PAIR
from grouptune.data.sources.table import Table
from grouptune.trl.data_utils import maybe_extract_prompt

PAIRS_IN_A_BLOCK = 1000  # each block gives its chosen answers, and then its rejected ones


def marked_table(table: Table, seed: int | None) -> Table:
    """The table with any pairs taken apart. With a `seed`, it is shuffled once for all epochs."""
    if {*PAIR} <= {*table.columns}:
        table = _unpaired(table)
    if seed is None:
        return table
    return replace(table, kept=[table.kept[n] for n in np.random.default_rng(seed).permutation(len(table))])


def _unpaired(pairs: Table) -> Table:
    blocks = (range(len(pairs))[start : start + PAIRS_IN_A_BLOCK] for start in range(0, len(pairs), PAIRS_IN_A_BLOCK))
    records: Sequence[tuple[int, bool]] = [(row, good) for block in blocks for good in (True, False) for row in block]

    def marked(record: tuple[int, bool]) -> Row:
        row, is_good = dict(pairs[record[0]]), record[1]
        row |= maybe_extract_prompt(row)
        chosen, rejected = (row.pop(name) for name in PAIR)
        return row | {"completion": chosen if is_good else rejected, "label": is_good}

    return Table(pairs.name, records, marked, kept=range(len(records)), numbers=[row for row, _ in records])
