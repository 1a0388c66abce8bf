"""Runs the model's passes in micro-batches that fit in memory, and spreads them over the workers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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

# A dummy episode for a worker that has none left, because sharded layers need every worker in every pass.
FILLER = Episode((0, 0), (1,))


class Executor:
    """Holds the scorer, the sampler and the weights that start-up chose, and decides where each episode is computed."""

    def __init__(
        self, scorer: Scorer, sampler: Sampler, weights: MasterWeights, workers: Workers, budget: Budget
    ) -> None:
        self.scorer, self.sampler, self.weights, self.workers, self.budget = scorer, sampler, weights, workers, budget
        self.policy, self.backend = scorer.policy, scorer.policy.backend
        self.weights_version = 0

    def weights_changed(self, version: int) -> None:
        """Note that the weights are now those after `version` optimizer steps. New episodes record that number."""
        self.weights_version = version
        self.sampler.weights_changed(version)

    @contextmanager
    def one_step(self, weights_version: int) -> Iterator[None]:
        """Let the update reuse the activations and image features that sampling computes in this block."""
        self.weights_changed(weights_version)
        with self.policy.one_step(), self.scorer.one_step(weights_version):
            yield

    @contextmanager
    def on_reference(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the model on a snapshot of earlier weights in this block."""
        with self.weights.restored(snapshot), self.policy.as_reference():
            yield

    @torch.no_grad()
    def read_each(
        self, read: Reader, episodes: Sequence[Episode], group_ids: Sequence[int] = (), owners: Sequence[int] = ()
    ) -> list[TokenScores]:
        """Score the episodes without gradients, each on one worker, and give every worker all scores on the CPU."""
        if any(episode.branch_starts for episode in episodes):
            by_episode = [episode.branches for episode in episodes]
            places = [place for place, own in enumerate(by_episode) for _ in own]
            group_ids, owners = ([values[place] for place in places if values] for values in (group_ids, owners))
            flat = iter(self.read_each(read, [branch for own in by_episode for branch in own], group_ids, owners))
            return [TokenScores.joined([next(flat) for _ in own]) for own in by_episode]

        def read_own_share(budget: int) -> dict[int, TokenScores]:
            scored: dict[int, TokenScores] = {}
            for members in self.own_micro_batches(episodes, budget, owners, group_ids):
                scores = self.read(read, part := [episodes[index] for index in members])
                if part:
                    scored |= zip(members, scores.split([len(item.loss_positions) for item in part]), strict=True)
            return scored

        self.policy.model.eval()
        shares = self.on_each_worker(read_own_share, self.sampler.release_memory)
        self.workers.run_on_all(interrupts.check)
        by_index = {index: scores for share in shares for index, scores in share.items()}
        return [by_index[index] for index in range(len(episodes))]

    def read(self, read: Reader, episodes: Sequence[Episode]) -> TokenScores:
        """Score one micro-batch on this worker. An empty one scores a dummy episode, which sharded workers need."""
        if not self.weights.is_sharded:  # sharded, the others would be left waiting
            interrupts.check()
        # FSDP looks for the tensors in a pass's result, and finds them in a dict.
        return TokenScores(**self.weights.run(lambda: vars(read(self.scorer, episodes or [FILLER]))))

    def on_each_worker(self, work: Callable[[int], T], undo: Callable[[], None]) -> list[T]:
        """Call `work` with the token budget on every worker, and return all their results.

        A worker that runs out of memory calls `undo`, and tries again with half the budget.
        """
        if self.weights.is_sharded:  # there is no second try: the others would be waiting in the middle of a pass
            return self.workers.gather(work(self.budget.size))
        return self.workers.run_on_all(partial(self.budget.fit, self.backend, work, undo))

    def own_micro_batches(
        self,
        episodes: Sequence[Episode],
        budget: int,
        owners: Sequence[int] = (),
        group_ids: Sequence[int] = (),
        ample: int | None = None,
    ) -> list[list[int]]:
        """Return this worker's micro-batches, as lists of indices into `episodes`.

        `owners` gives each episode a rank, or else the work is balanced. Episodes with the same group id stay together.
        A sharded model needs as many passes from every worker, so some micro-batches may be empty.
        """
        owners = owners or self._balanced_owners(episodes, group_ids)
        own = [index for index, owner in enumerate(owners) if owner == self.workers.rank]
        if group_ids:
            groups = _grouped(own, group_ids)
            cut = self.scorer.micro_batches_of_groups([[episodes[i] for i in group] for group in groups], budget)
            parts = [[index for place in part for index in groups[place]] for part in cut]
        else:
            cut = self.scorer.micro_batches([episodes[index] for index in own], budget, ample)
            parts = [[own[place] for place in part] for part in cut]
        passes = max(self.workers.gather(len(parts))) if self.weights.is_sharded else len(parts)
        return parts + [[] for _ in range(passes - len(parts))]

    def _balanced_owners(self, episodes: Sequence[Episode], group_ids: Sequence[int]) -> list[int]:
        """Assign episodes to ranks so that each has about as many distinct tokens. A prompt's answers stay together."""
        if self.workers.count == 1:
            return [0] * len(episodes)
        # Only sampled episodes come in groups with one prompt.
        prompts = [item.tokens[: item.loss_positions[0]] if item.logprobs else item.tokens for item in episodes]
        groups = _grouped(range(len(episodes)), group_ids or prompts)
        ranks = self.workers.assign_ranks([count_nodes([episodes[i].context for i in group]) for group in groups])
        owners = {index: rank for group, rank in zip(groups, ranks, strict=True) for index in group}
        return [owners[index] for index in range(len(episodes))]


def _grouped(indices: Iterable[int], keys: Sequence[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[keys[index]].append(index)
    return list(groups.values())
