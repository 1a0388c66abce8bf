"""Trains episodes that have several branches: the model reads each branch, and the loss sees each episode whole."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics
from grouptune.engine.executor import Executor
from grouptune.engine.scoring.batch import LossBatch, MicroBatch, Record
from grouptune.engine.scoring.scorers import Reader, Scorer, TokenScores

ByBranch = Mapping[int, TokenScores]


@dataclass(frozen=True, kw_only=True)
class BranchBatch(LossBatch):
    """Presents a batch to the engine as a list of branches, each of which is a plain episode.

    An episode's branches share a micro-batch, because a loss may depend on all of its tokens together. If they do not
    fit into one, they are first scored without gradients. Each micro-batch then takes the loss of the whole episode,
    with those scores for the branches that it lacks, and the gradients add up to that of the one loss.
    """

    asks_for_reference: bool  # type: ignore[misc]
    whole: LossBatch
    owners: Sequence[int]  # for each branch, its episode's index in `whole`
    scores: ByBranch  # of the branches of the episodes that do not fit
    references: ByBranch

    @classmethod
    def of(
        cls, whole: LossBatch, places: Sequence[int], executor: Executor, reference: Mapping[str, Tensor] | None
    ) -> Self:
        """Split the episodes at these places of a batch, and score those that are too large for one micro-batch."""
        by_episode = {place: whole.episodes[place].branches for place in places}
        branches = [branch for own in by_episode.values() for branch in own]
        owners = [place for place, own in by_episode.items() for _ in own]
        sampled_by = [whole.sampled_by[place] for place in owners] if whole.sampled_by else []

        budget = min(executor.workers.gather(executor.budget.size))
        too_large = {place for place, own in by_episode.items() if len(executor.scorer.micro_batches(own, budget)) > 1}
        apart = [index for index, place in enumerate(owners) if place in too_large]

        def read_apart(read: Reader) -> ByBranch:
            ranks = [sampled_by[index] for index in apart] if sampled_by else []
            return dict(zip(apart, executor.read_each(read, [branches[n] for n in apart], (), ranks), strict=True))

        scores: ByBranch = read_apart(whole.read) if apart else {}
        references: ByBranch = {}
        if apart and reference is not None and whole.asks_for_reference:
            with executor.on_reference(reference):
                references = read_apart(lambda scorer, part: scorer.score(part, whole.temperature, whole.diagnostics))
        unused_ids = count(len(whole.episodes))
        return cls(
            episodes=branches,
            weights=whole.weights[owners],
            temperature=whole.temperature,
            diagnostics=whole.diagnostics,
            sampled_by=sampled_by,
            group_ids=[next(unused_ids) if place in too_large else place for place in owners],
            asks_for_reference=whole.asks_for_reference,
            whole=whole,
            owners=owners,
            scores=scores,
            references=references,
        )

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        return self.whole.read(scorer, episodes)

    def loss(self, part: MicroBatch) -> Record:
        places = list(dict.fromkeys(self.owners[index] for index in part.members))
        if self.scores.keys().isdisjoint(part.members):
            return self.whole.loss(replace(part, members=places))
        # An episode is logged with its first branch. With any other, only its gradient counts.
        logged = [place for place in places if self.owners.index(place) in part.members]
        record = self._whole_loss(part, logged) if logged else {"loss": torch.zeros(0)}
        if others := [place for place in places if place not in logged]:
            terms = self._whole_loss(part, others)["loss"]
            record["loss"] = torch.cat([record["loss"], terms - terms.detach()])
        return record

    def update_metrics(self, record: Record) -> Metrics:
        return self.whole.update_metrics(record)

    def _whole_loss(self, part: MicroBatch, places: Sequence[int]) -> Record:
        """Return the loss of whole episodes, of which the micro-batch may hold only some branches."""
        needed = [index for place in places for index, owner in enumerate(self.owners) if owner == place]
        scores = self._completed(part.scores, part.members, self.scores, needed)
        reference = part.reference and self._completed(part.reference, part.members, self.references, needed)
        return self.whole.loss(replace(part, members=places, scores=scores, reference=reference))

    def _completed(
        self, computed: TokenScores, members: Sequence[int], known: ByBranch, needed: Iterable[int]
    ) -> TokenScores:
        """Join the scores of the `needed` branches: those just computed for `members`, and the rest from `known`."""
        lengths = [len(self.episodes[index].loss_positions) for index in members]
        by_branch = {**known, **dict(zip(members, computed.split(lengths), strict=True))}
        return replace(TokenScores.joined([by_branch[index] for index in needed]), are_samplers=computed.are_samplers)
