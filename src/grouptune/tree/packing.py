"""Cuts episodes into micro-batches, and packs each micro-batch for one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray

from grouptune.core.episodes import Episode, Image
from grouptune.tree.prefix_tree import ROOT, PrefixTree, Run

# Takes tokens, their images and a length, and returns [axes, length] position ids, or None if these are the depths.
Positions = Callable[[Sequence[int], Sequence[Image], int], NDArray[np.int64] | None]


@dataclass(frozen=True)
class PackedTree:
    """Holds the prefix tree of some episodes as one list of tokens in depth-first order, so that node n is token n."""

    tokens: list[int]
    runs: dict[tuple[int, ...], Run]  # of each distinct context
    predictors: NDArray[np.int64]  # [loss tokens of all episodes]: the node whose output predicts each


@dataclass(frozen=True)
class PaddedBatch:
    """Holds the distinct contexts of some episodes as the padded rows of a matrix."""

    tokens: NDArray[np.int64]  # [sequences, length]
    mask: NDArray[np.int64]  # the same shape: 0 for padding
    predictors: NDArray[np.int64]  # [loss tokens of all episodes]: the flat position whose output predicts each


def pack_tree(episodes: Sequence[Episode], positions: Positions) -> PackedTree:
    """Pack episodes for one forward pass in which each distinct prefix is computed once."""
    runs, tokens = {}, list[int]()
    previous, path = tuple[int, ...](), np.empty(0, dtype=np.int64)
    images = {episode.context: episode.images for episode in episodes}
    for context in sorted(images):  # in this order, a context shares most with the one before it
        shared = sum(takewhile(bool, map(eq, previous, context)))
        previous, path = context, np.append(path[:shared], np.arange(len(context) - shared) + len(tokens))
        runs[context] = Run(path, shared, positions(context, images[context], len(context)))
        tokens += context[shared:]
    predictors = [runs[episode.context].path[np.array(episode.loss_positions) - 1] for episode in episodes]
    return PackedTree(tokens, runs, np.concatenate(predictors))


def pack_padded(episodes: Sequence[Episode]) -> PaddedBatch:
    """Pack episodes as rows that are padded on the right, where no causal model sees it, recurrent ones included."""
    rows = {context: row for row, context in enumerate(sorted({episode.context for episode in episodes}))}
    width = max(map(len, rows))
    tokens = np.array([context + context[-1:] * (width - len(context)) for context in rows])
    mask = np.arange(width) < np.array([len(context) for context in rows])[:, None]
    predictors = [rows[episode.context] * width + np.array(episode.loss_positions) - 1 for episode in episodes]
    return PaddedBatch(tokens, mask.astype(np.int64), np.concatenate(predictors))


def cut_tree(episodes: Sequence[Episode], budget: int) -> list[list[int]]:
    """Group the episodes' indices into micro-batches whose trees have at most `budget` nodes.

    Episodes with the same prompt stay together whenever they fit in a micro-batch of their own. A single episode may
    exceed the budget.
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in sorted(range(len(episodes)), key=lambda index: episodes[index].context):
        episode = episodes[index]
        groups.setdefault(episode.tokens[: episode.loss_positions[0]], []).append(index)

    batches: list[list[int]] = []
    tree = PrefixTree()
    pending = list(reversed(groups.values()))
    while pending:
        members = pending.pop()
        before = len(tree)
        paths = [tree.extend(ROOT, episodes[index].context)[0] for index in members]
        if batches and len(tree) <= max(budget, before):
            batches[-1] += members
            continue
        fresh = PrefixTree()
        for index in members:
            fresh.extend(ROOT, episodes[index].context)
        if len(fresh) <= budget or len(members) == 1:
            batches.append(members)
            tree = fresh
        else:
            for path in paths:
                tree.release(path[-1])
            pending += [[index] for index in reversed(members)]
    return batches


def cut_padded(episodes: Sequence[Episode], budget: int) -> list[list[int]]:
    """Group the episodes' indices into micro-batches of at most `budget` tokens, padding included.

    The sequences of a micro-batch have the same images.
    """
    batches: list[list[int]] = []
    images = [[image.token for image in episode.images] for episode in episodes]
    for index in sorted(range(len(episodes)), key=lambda index: (images[index], -len(episodes[index].context))):
        first = batches[-1][0] if batches else index
        if (
            batches
            and images[index] == images[first]
            and (len(batches[-1]) + 1) * len(episodes[first].context) <= budget
        ):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
