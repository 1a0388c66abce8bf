"""Cuts episodes into micro-batches, and packs each micro-batch for one forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from grouptune.core.episodes import Episode, Image
from grouptune.tree.prefix_tree import PrefixTree, Run, common_length, count_nodes

T = TypeVar("T")
# Maps tokens, their images and a length to [axes, length] position ids, or to None if positions just count up.
Positions = Callable[[Sequence[int], Sequence[Image], int], NDArray[np.int64] | None]

REPEATED_SHARE = 0.1  # of a micro-batch, which may be computed twice to save memory


@dataclass(frozen=True)
class PackedTree:
    """Holds the prefix tree of some episodes as one list of tokens in depth-first order, so that node n is token n."""

    tokens: list[int]
    runs: dict[tuple[int, ...], Run]  # by each distinct `Episode.context`
    predictors: NDArray[np.int64]  # [loss tokens of all episodes]: the node whose output predicts each


@dataclass(frozen=True)
class PaddedBatch:
    """Holds the input tokens of some episodes as the padded rows of a matrix, with one row for equal inputs."""

    tokens: NDArray[np.int64]  # [sequences, length]
    mask: NDArray[np.int64]  # the same shape: 0 for padding
    predictors: NDArray[np.int64]  # [loss tokens of all episodes]: the flat position whose output predicts each


def pack_tree(episodes: Sequence[Episode], positions: Positions) -> PackedTree:
    """Pack episodes for one forward pass in which each distinct prefix is computed once."""
    runs, tokens = {}, list[int]()
    previous, path = tuple[int, ...](), np.empty(0, dtype=np.int64)
    images = {episode.context: episode.images for episode in episodes}
    for context in sorted(images):  # in this order, a context shares most with the one before it
        shared = common_length(previous, context)
        previous, path = context, np.append(path[:shared], np.arange(len(context) - shared) + len(tokens))
        runs[context] = Run(path, shared, positions(context, images[context], len(context)))
        tokens += context[shared:]
    predictors = [runs[episode.context].path[np.array(episode.loss_positions) - 1] for episode in episodes]
    return PackedTree(tokens, runs, np.concatenate(predictors))


def pack_padded(episodes: Sequence[Episode]) -> PaddedBatch:
    """Pack episodes as rows that are padded on the right, where a causal model's real tokens never see the padding."""
    rows = {context: row for row, context in enumerate(sorted({episode.context for episode in episodes}))}
    width = max(map(len, rows))
    tokens = np.array([context + context[-1:] * (width - len(context)) for context in rows])
    mask = np.arange(width) < np.array([len(context) for context in rows])[:, None]
    predictors = [rows[episode.context] * width + np.array(episode.loss_positions) - 1 for episode in episodes]
    return PaddedBatch(tokens, mask.astype(np.int64), np.concatenate(predictors))


def cut_tree(episodes: Sequence[Episode], budget: int, ample: int | None = None) -> list[list[int]]:
    """Group the episodes' indices into micro-batches whose trees have at most `budget` nodes.

    Episodes with the same prompt stay together whenever they fit in a micro-batch of their own. A single episode may
    exceed the budget. A micro-batch also ends at `ample` nodes, unless the next one would then repeat many of them.
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in sorted(range(len(episodes)), key=lambda index: episodes[index].context):
        episode = episodes[index]
        groups.setdefault(episode.tokens[: episode.loss_positions[0]], []).append(index)

    batches: list[list[int]] = []
    tree = PrefixTree()
    for prompt, group in groups.items():
        # Rows that are trained whole all have the same prompt, of one token, and gain nothing from staying together.
        room = min(ample, budget) if ample and len(prompt) <= REPEATED_SHARE * ample else budget
        is_small = count_nodes(episodes[index].context for index in group) <= room
        for members in [group] if is_small else [[index] for index in group]:
            contexts, before = [episodes[index].context for index in members], len(tree)
            after = len(tree.add_all(contexts))
            is_ample = ample and after > ample and count_nodes(contexts) - (after - before) <= REPEATED_SHARE * ample
            if not batches or after > max(budget, before) or is_ample:
                tree = PrefixTree().add_all(contexts)
                batches.append([])
            batches[-1] += members
    return batches


def cut_padded(episodes: Sequence[Episode], budget: int) -> list[list[int]]:
    """Group the episodes' indices into micro-batches of at most `budget` tokens, padding included.

    The sequences of a micro-batch have the same images.
    """
    images = [[image.token for image in episode.images] for episode in episodes]
    lengths = [len(episode.context) for episode in episodes]

    def fits(batch: Sequence[int], _: int) -> bool:
        return images[batch[0]] == images[batch[-1]] and len(batch) * lengths[batch[0]] <= budget

    return list(
        batched(sorted(range(len(episodes)), key=lambda n: (images[n], -lengths[n])), lengths.__getitem__, fits)
    )


def batched(
    items: Iterable[T], size: Callable[[T], int], fits: Callable[[Sequence[T], int], bool], most: float = inf
) -> Iterator[list[T]]:
    """Cut items into consecutive batches of at most `most`, which grow while `fits(batch, total size)` is true."""
    batch, total = list[T](), 0
    for item in items:
        batch.append(item)
        total += size(item)
        if len(batch) > 1 and (len(batch) > most or not fits(batch, total)):
            yield batch[:-1]
            batch, total = [item], size(item)
    if batch:
        yield batch
