"""The parts that were chosen at start-up, working together on all workers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from grouptune import interrupts
from grouptune.backends.budget import Budget
from grouptune.distributed.workers import Workers
from grouptune.episodes import Episode
from grouptune.models.scorers import Scorer, TokenScores
from grouptune.models.weights import MasterWeights
from grouptune.sampling.protocol import Sampler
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

    @torch.no_grad()
    def score(self, episodes: Sequence[Episode], describe: bool) -> list[TokenScores]:
        self.policy.model.eval()
        shares = self.on_each_worker(partial(self._score_own_share, episodes, describe), self.sampler.release_memory)
        self.workers.run_on_all(interrupts.check)
        by_index = {index: scores for share in shares for index, scores in share.items()}
        return [by_index[index] for index in range(len(episodes))]

    def on_each_worker(self, work: Callable[[int], T], undo: Callable[[], None]) -> list[T]:
        """Everyone's result of `work`, which takes the token budget. A lack of memory halves that."""
        if self.weights.is_sharded:  # there is no second try: the others would be waiting in the middle of a pass
            return self.workers.gather(work(self.budget.size))
        return self.workers.run_on_all(lambda: self.budget.fit(self.backend, work, undo))

    def own_micro_batches(
        self, episodes: Sequence[Episode], budget: int, owners: Sequence[int] = ()
    ) -> list[list[int]]:
        """This worker's micro-batches, as indices of `episodes`. `owners` gives each a rank, or else they are balanced.

        A sharded model needs as many passes from every worker, so some may be empty.
        """
        own = [index for index, owner in enumerate(owners or self._balanced(episodes)) if owner == self.workers.rank]
        parts = self.scorer.micro_batches([episodes[index] for index in own], budget)
        passes = max(self.workers.gather(len(parts))) if self.weights.is_sharded else len(parts)
        return [[own[place] for place in part] for part in parts] + [[] for _ in range(passes - len(parts))]

    def forward(self, episodes: Sequence[Episode], temperature: float, describe: bool) -> TokenScores:
        """Score one micro-batch on this worker."""
        if not self.weights.is_sharded:  # or the other workers would wait for this one
            interrupts.check()
        # FSDP looks for the tensors in a pass's result, and finds them in a dict.
        fields = self.weights.run(lambda: vars(self.scorer.score(episodes or [FILLER], temperature, describe)))
        return TokenScores(**fields)

    def _score_own_share(self, episodes: Sequence[Episode], describe: bool, budget: int) -> dict[int, TokenScores]:
        scored = {}
        for members in self.own_micro_batches(episodes, budget):
            scores, start = self.forward([episodes[index] for index in members], 1.0, describe), 0
            by_token = {name: values.cpu() for name, values in vars(scores).items() if isinstance(values, Tensor)}
            for index in members:
                span = slice(start, start := start + len(episodes[index].chosen))
                own: dict[str, Any] = {name: values[span].clone() for name, values in by_token.items()}
                scored[index] = replace(scores, **own)
        return scored

    def _balanced(self, episodes: Sequence[Episode]) -> list[int]:
        """A rank for each episode, so that all have about as many distinct tokens. A prompt's answers stay together."""
        if self.workers.count == 1:
            return [0] * len(episodes)
        # An episode that was not sampled has no group.
        prompts = [episode.tokens[: episode.chosen[0]] if episode.logprobs else episode.tokens for episode in episodes]
        groups = defaultdict(list)
        for prompt, episode in zip(prompts, episodes, strict=True):
            groups[prompt].append(episode.context)
        ranks = self.workers.assign_ranks([count_nodes(contexts) for contexts in groups.values()])
        owners = dict(zip(groups, ranks, strict=True))
        return [owners[prompt] for prompt in prompts]
