"""Episodes -> micro-batches, each laid out for one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.episodes import Episode, Image
from grouptune.model.native.attention import Paths
from grouptune.model.plan import Kernel, Plan
from grouptune.model.tree import ROOT, PrefixTree, Run


@dataclass(frozen=True)
class Layout:
    input_ids: Tensor  # [1, nodes] for a tree, [sequences, length] on the stock path
    plan: Plan | Paths | Kernel | None  # for a tree
    attention_mask: Tensor | None  # for the stock path
    predicting: Tensor  # [rows]: the distinct flat positions that predict a chosen token
    rows: Tensor  # [chosen tokens of all episodes, in order]: indices into `predicting`
    targets: Tensor  # the same shape: the chosen tokens
    # For a tree: its sequences in packed order, each with the depth at which its own nodes start.
    sequences: Sequence[tuple[tuple[int, ...], int]] = ()
    images: Sequence[Image] = ()  # on the stock path, those of each sequence


Positions = Callable[[Sequence[int], Sequence[Image], int], NDArray[np.int64] | None]
Planner = Callable[[Sequence[Run]], Plan | Paths | Kernel]


def tree_layout(episodes: Sequence[Episode], device: torch.device, positions: Positions, planner: Planner) -> Layout:
    tree = PrefixTree()
    paths, runs, tokens = {}, [], list[int]()
    images = {episode.context: episode.images for episode in episodes}
    for context in sorted(images):  # depth first
        nodes, new = tree.extend(ROOT, context)
        paths[context] = np.array(nodes)
        runs.append(Run(paths[context], len(nodes) - new, positions(context, images[context], len(context))))
        tokens += context[len(nodes) - new :]
    sources = [paths[episode.context][np.array(episode.chosen) - 1] for episode in episodes]
    input_ids = torch.tensor([tokens], device=device)
    sequences = [(context, run.start) for context, run in zip(paths, runs, strict=True)]
    shown = [image for own in images.values() for image in own]
    return Layout(input_ids, planner(runs), None, *_targets(episodes, sources, device), sequences, shown)


def padded_layout(episodes: Sequence[Episode], device: torch.device) -> Layout:
    """Padding goes on the right, where no causal model can see it, recurrent ones included."""
    lines = {context: line for line, context in enumerate(sorted({episode.context for episode in episodes}))}
    width = max(map(len, lines))
    input_ids = torch.tensor([context + context[-1:] * (width - len(context)) for context in lines])
    mask = torch.arange(width) < torch.tensor([len(context) for context in lines])[:, None]
    sources = [lines[episode.context] * width + np.array(episode.chosen) - 1 for episode in episodes]
    targets = _targets(episodes, sources, device)
    return Layout(input_ids.to(device), None, mask.long().to(device), *targets, images=episodes[0].images)


def _targets(
    episodes: Sequence[Episode], sources: Sequence[np.ndarray], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    predicting, rows = torch.from_numpy(np.concatenate(sources)).unique(return_inverse=True)
    targets = torch.tensor([token for episode in episodes for token in episode.chosen_tokens])
    return predicting.to(device), rows.to(device), targets.to(device)


def cut_tree(episodes: Sequence[Episode], budget: int) -> list[list[int]]:
    """Indices of micro-batches whose trees have at most `budget` nodes, unless one episode has more.

    Episodes with the same prompt stay together whenever they fit in a micro-batch of their own.
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in sorted(range(len(episodes)), key=lambda index: episodes[index].context):
        episode = episodes[index]
        groups.setdefault(episode.tokens[: episode.chosen[0]], []).append(index)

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
    """The same for the stock path, where each sequence costs as much as the longest beside it.

    The sequences of a micro-batch have the same images.
    """
    batches: list[list[int]] = []
    images = [[image.token for image in episode.images] for episode in episodes]
    for index in sorted(range(len(episodes)), key=lambda index: (images[index], -episodes[index].chosen[-1])):
        first = batches[-1][0] if batches else index
        if batches and images[index] == images[first] and (len(batches[-1]) + 1) * episodes[first].chosen[-1] <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
