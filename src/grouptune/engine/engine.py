"""The parts that were chosen at start-up, working together on all workers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from grouptune.backends.budget import Budget
from grouptune.core import interrupts
from grouptune.core.episodes import Episode
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.scoring.scorers import Reader, Scorer, TokenScores
from grouptune.models.weights import MasterWeights
from grouptune.tree.prefix_tree import count_nodes

T = TypeVar("T")

# What a worker with nothing left computes, because sharded layers need everyone in every pass.
FILLER = Episode((0, 0), (1,))


class Engine:
    """The `Engine` that methods see, with what the update needs beside that."""

    def __init__(
        self, scorer: Scorer, sampler: Sampler, weights: MasterWeights, workers: Workers, budget: Budget
    ) -> None:
        self.scorer, self.sampler, self.weights, self.workers, self.budget = scorer, sampler, weights, workers, budget
        self.policy, self.backend = scorer.policy, scorer.policy.backend
        self.weights_version = 0
        self.reference: Mapping[str, Tensor] | None = None  # a snapshot of the starting weights
        self.frozen_scorer: Scorer | None = None

    @contextmanager
    def one_step(self, weights_version: int) -> Iterator[None]:
        """Around sampling and the update on the weights that this many optimizer steps have made."""
        self.weights_version = weights_version
        self.sampler.weights_changed(weights_version)
        with self.policy.one_step(), self.scorer.one_step(weights_version):
            yield

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        with self.weights.gathered():
            yield self.sampler

    def score(self, episodes: Sequence[Episode], describe: bool) -> list[TokenScores]:
        return self.read_each(lambda scorer, part: scorer.score(part, 1.0, describe), episodes)

    @torch.no_grad()
    def read_each(
        self,
        read: Reader,
        episodes: Sequence[Episode],
        rows: Sequence[int] = (),
        *,
        owners: Sequence[int] = (),
        as_reference: bool = False,
    ) -> list[TokenScores]:
        self.policy.model.eval()
        with ExitStack() as stack:
            if as_reference and self.frozen_scorer:
                read = partial(_read_by, self.frozen_scorer, read)
            elif as_reference:
                assert self.reference is not None
                stack.enter_context(self.weights.restored(self.reference))
                stack.enter_context(self.policy.as_reference())
            work = partial(self._read_own_share, read, episodes, owners, rows)
            shares = self.on_each_worker(work, self.sampler.release_memory)
        self.workers.run_on_all(interrupts.check)
        by_index = {index: scores for share in shares for index, scores in share.items()}
        return [by_index[index] for index in range(len(episodes))]

    def on_each_worker(self, work: Callable[[int], T], undo: Callable[[], None]) -> list[T]:
        """Everyone's result of `work`, which takes the token budget. A lack of memory halves that."""
        if self.weights.is_sharded:  # there is no second try: the others would be waiting in the middle of a pass
            return self.workers.gather(work(self.budget.size))
        return self.workers.run_on_all(lambda: self.budget.fit(self.backend, work, undo))

    def own_micro_batches(
        self, episodes: Sequence[Episode], budget: int, owners: Sequence[int] = (), rows: Sequence[int] = ()
    ) -> list[list[int]]:
        """This worker's micro-batches, as indices of `episodes`. `owners` gives each a rank, or else they are balanced.

        Episodes with the same number in `rows` stay together. A sharded model needs as many passes from every worker,
        so some micro-batches may be empty.
        """
        owners = owners or self._balanced(episodes, rows)
        own = [index for index, owner in enumerate(owners) if owner == self.workers.rank]
        if rows:
            members = _grouped(own, rows)
            cut = self.scorer.micro_batches_of_rows([[episodes[index] for index in row] for row in members], budget)
            parts = [[index for place in part for index in members[place]] for part in cut]
        else:
            cut = self.scorer.micro_batches([episodes[index] for index in own], budget)
            parts = [[own[place] for place in part] for part in cut]
        passes = max(self.workers.gather(len(parts))) if self.weights.is_sharded else len(parts)
        return parts + [[] for _ in range(passes - len(parts))]

    def forward(self, episodes: Sequence[Episode], temperature: float, describe: bool) -> TokenScores:
        """Score one micro-batch on this worker."""
        return self.read(lambda scorer, part: scorer.score(part, temperature, describe), episodes)

    def read(self, read: Reader, episodes: Sequence[Episode]) -> TokenScores:
        """As `forward`, with any reader."""
        if not self.weights.is_sharded:  # or the other workers would wait for this one
            interrupts.check()
        # FSDP looks for the tensors in a pass's result, and finds them in a dict.
        return TokenScores(**self.weights.run(lambda: vars(read(self.scorer, episodes or [FILLER]))))

    def _read_own_share(
        self, read: Reader, episodes: Sequence[Episode], owners: Sequence[int], rows: Sequence[int], budget: int
    ) -> dict[int, TokenScores]:
        scored: dict[int, TokenScores] = {}
        for members in self.own_micro_batches(episodes, budget, owners, rows):
            scores = self.read(read, part := [episodes[index] for index in members])
            if part:
                scored |= zip(members, scores.split([len(episode.loss_positions) for episode in part]), strict=True)
        return scored

    def _balanced(self, episodes: Sequence[Episode], rows: Sequence[int]) -> list[int]:
        """A rank for each episode, so that all have about as many distinct tokens. A prompt's answers stay together."""
        if self.workers.count == 1:
            return [0] * len(episodes)
        # An episode that was not sampled has no group.
        prompts = [
            episode.tokens[: episode.loss_positions[0]] if episode.logprobs else episode.tokens for episode in episodes
        ]
        groups = _grouped(range(len(episodes)), rows or prompts)
        ranks = self.workers.assign_ranks([count_nodes([episodes[i].context for i in group]) for group in groups])
        owners = {index: rank for group, rank in zip(groups, ranks, strict=True) for index in group}
        return [owners[index] for index in range(len(episodes))]


def _grouped(indices: Iterable[int], keys: Sequence[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[keys[index]].append(index)
    return list(groups.values())


def _read_by(frozen: Scorer, read: Reader, _: Scorer, episodes: Sequence[Episode]) -> TokenScores:
    """Read a micro-batch that was cut for the policy's scorer. A padded one takes only one set of images at a time."""
    scored: dict[int, TokenScores] = {}
    for members in frozen.micro_batches(episodes, len(episodes) * max(len(item.context) for item in episodes)):
        part = [episodes[index] for index in members]
        scored |= zip(members, read(frozen, part).split([len(episode.loss_positions) for episode in part]), strict=True)
    return TokenScores.joined([scored[index] for index in range(len(episodes))])
