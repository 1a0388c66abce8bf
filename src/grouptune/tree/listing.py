"""Lists the nodes that a pass attends to in one flat array, for a kernel that reads keys in blocks.

A prefix that neighbouring runs have in common is listed once, with the range of all their queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from grouptune.tree.prefix_tree import Run


@dataclass(frozen=True)
class KeyListing:
    """Lists the keys of one attention pass, each with the range of queries that may see it.

    Query q sees a key if `first_query <= q < end_query` and the key is no deeper than q.
    """

    keys: NDArray[np.int32]  # [4, keys]: node, depth, first query, end query
    query_depths: NDArray[np.int32]  # [queries]
    shared: NDArray[np.int64]  # [runs]: how many nodes each run shares with the one before it


def list_keys(runs: Sequence[Run], is_decoding: bool = False) -> KeyListing:
    """List the keys that the new nodes of `runs` attend to. For a whole tree in depth-first order, key n is node n.

    Each new node is a query. In decoding, a run has one query, which starts at its first new node and moves down.
    """
    counts = [1 if is_decoding else run.new_count for run in runs]
    offsets = np.cumsum([0, *counts])
    shared = np.array([0, *(_common_length(left.path, right.path) for left, right in pairwise(runs))])
    sizes = [len(run.path) - common for run, common in zip(runs, shared, strict=True)]
    keys, end = np.empty((4, sum(sizes)), dtype=np.int32), sum(sizes)
    reach = np.zeros(max(len(run.path) for run in runs), dtype=np.int32)  # by depth: where that node's queries end
    for index in reversed(range(len(runs))):
        run, common = runs[index], shared[index]
        continued = shared[index + 1] if index + 1 < len(runs) else 0
        reach[continued : len(run.path)] = offsets[index + 1]
        depths, own = np.arange(common, len(run.path)), keys[:, end - sizes[index] : end]
        own[0], own[1], own[3] = run.path[common:], depths, reach[common : len(run.path)]
        own[2] = offsets[index] + (0 if is_decoding else np.maximum(depths - run.start, 0))
        end -= sizes[index]
    query_depths = [np.arange(run.start, run.start + count) for run, count in zip(runs, counts, strict=True)]
    return KeyListing(keys, np.concatenate(query_depths).astype(np.int32), shared)


def _common_length(left: NDArray[np.int64], right: NDArray[np.int64]) -> int:
    length = min(len(left), len(right))
    return int(np.count_nonzero(left[:length] == right[:length]))  # two paths of a tree never meet again
