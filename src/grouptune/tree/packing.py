"""Episodes -> micro-batches, each packed for one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grouptune.core.episodes import Episode, Image
from grouptune.tree.prefix_tree import ROOT, PrefixTree, Run

# From tokens, their images and a length to [axes, length] position ids. None means that a position is the depth.
Positions = Callable[[Sequence[int], Sequence[Image], int], NDArray[np.int64] | None]


@dataclass(frozen=True)
class PackedTree:
    """The distinct tokens of some episodes in depth-first order, so that node n is token n."""

    tokens: list[int]
    runs: dict[tuple[int, ...], Run]  # of each distinct context
    predictors: NDArray[np.int64]  # [loss tokens of all episodes]: the node whose output predicts each


@dataclass(frozen=True)
class PaddedBatch:
    """The distinct contexts of some episodes, one in each row."""

    tokens: NDArray[np.int64]  # [sequences, length]
    mask: NDArray[np.int64]  # the same shape: 0 for padding
    predictors: NDArray[np.int64]  # [loss tokens of all episodes]: the flat position whose output predicts each


def pack_tree(episodes: Sequence[Episode], positions: Positions) -> PackedTree:
    tree, runs, tokens = PrefixTree(), {}, list[int]()
    images = {episode.context: episode.images for episode in episodes}
    for context in sorted(images):  # depth first
        nodes, new = tree.extend(ROOT, context)
        runs[context] = Run(np.array(nodes), len(nodes) - new, positions(context, images[context], len(context)))
        tokens += context[len(nodes) - new :]
    predictors = [runs[episode.context].path[np.array(episode.loss_positions) - 1] for episode in episodes]
    return PackedTree(tokens, runs, np.concatenate(predictors))


def pack_padded(episodes: Sequence[Episode]) -> PaddedBatch:
    """Padding goes on the right, where no causal model can see it, recurrent ones included."""
    rows = {context: row for row, context in enumerate(sorted({episode.context for episode in episodes}))}
    width = max(map(len, rows))
    tokens = np.array([context + context[-1:] * (width - len(context)) for context in rows])
    mask = np.arange(width) < np.array([len(context) for context in rows])[:, None]
    predictors = [rows[episode.context] * width + np.array(episode.loss_positions) - 1 for episode in episodes]
    return PaddedBatch(tokens, mask.astype(np.int64), np.concatenate(predictors))


def cut_tree(episodes: Sequence[Episode], budget: int) -> list[list[int]]:
    """Indices of micro-batches whose trees have at most `budget` nodes, unless one episode has more.

    Episodes with the same prompt stay together whenever they fit in a micro-batch of their own.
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
                tree.release(path)
            pending += [[index] for index in reversed(members)]
    return batches


def cut_padded(episodes: Sequence[Episode], budget: int) -> list[list[int]]:
    """Indices of micro-batches of at most `budget` tokens, when each sequence is padded to the longest beside it.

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
