"""The interface between a loss and the engine, which computes its gradient one micro-batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics
from grouptune.engine.scoring.scorers import Scorer, TokenScores

Record = dict[str, Tensor]  # the values from which a step's metrics are made: mostly one for each loss token


@dataclass(frozen=True)
class MicroBatch:
    """The episodes of a batch that went through the model together, with their scores."""

    members: Sequence[int]  # their indices in the batch
    scores: TokenScores
    reference: TokenScores | None  # under the reference's weights, if the batch asks for them
    is_on_policy: bool  # the weights are still those that sampled the batch


@dataclass(frozen=True, kw_only=True)
class LossBatch(ABC):
    """Episodes and a loss on them that is a sum over micro-batches. `forward_backward` takes one of these."""

    uses_dropout: ClassVar[bool] = False
    asks_for_reference: ClassVar[bool] = True  # each `MicroBatch` has the reference's scores, if there is a reference
    is_costly_to_split: ClassVar[bool] = False  # several micro-batches need one more forward pass
    episodes: Sequence[Episode]
    # [episodes]: the weight of each of its loss tokens, fixed for the step so that micro-batches add up
    weights: Tensor
    temperature: float = 1.0
    diagnostics: bool = False  # also compute each token's entropy, and whether it is the likeliest
    sampled_by: Sequence[int] = ()  # the rank of the worker that sampled each episode
    group_ids: Sequence[int] = ()  # episodes with the same id share a micro-batch and a worker

    def unmasked(self) -> list[int]:
        """Return the indices of the episodes that count in the loss, which are those with a weight above 0."""
        return (self.weights > 0).nonzero().flatten().tolist()

    def trained(self) -> list[int]:
        """Return the indices of the episodes that can have a gradient. The engine skips the others."""
        return self.unmasked()

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        """Run the model on one micro-batch. A loss that needs more than log-probs overrides this."""
        return scorer.score(episodes, self.temperature, self.diagnostics)

    @abstractmethod
    def loss(self, part: MicroBatch) -> Record:
        """Return a micro-batch's terms of the loss under "loss", and any other values that `update_metrics` needs."""

    def update_metrics(self, record: Record) -> Metrics:
        """Compute the step's metrics from what `loss` returned, concatenated over all micro-batches and workers."""
        return {}

    def subset_metrics(self, record: Record, members: Sequence[int]) -> Metrics:
        """Compute metrics for subsets of the batch. `members` lists the episodes in the order of `record`."""
        return {}

    def by_token(self, values: Tensor, part: MicroBatch) -> Tensor:
        """Repeat each episode's value for every loss token that it has in the micro-batch, in fp32 on the device."""
        lengths = torch.tensor([len(self.episodes[index].loss_positions) for index in part.members])
        return values[part.members].repeat_interleave(lengths).float().to(part.scores.logprobs.device)
