"""Gradients of losses that are plain functions of the episodes' log-probs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.engine.scoring.batch import LossBatch, MicroBatch, Record
from grouptune.engine.scoring.scorers import Reader, Scorer, TokenScores

EpisodeLoss = Callable[[Tensor, int], Tensor]  # from an episode's log-probs and its index
BatchLoss = Callable[[list[Tensor]], Tensor]  # from the log-probs of all episodes


class SplitBatch(Exception):
    """Raised when a loss of the whole batch meets only a part of it."""


@dataclass(frozen=True, kw_only=True)
class _FunctionBatch(LossBatch):
    asks_for_reference = False
    reader: Reader

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        return self.reader(scorer, episodes)

    def _by_episode(self, part: MicroBatch) -> dict[int, Tensor]:
        lengths = [len(self.episodes[index].loss_positions) for index in part.members]
        return dict(zip(part.members, part.scores.logprobs.split(lengths), strict=True))


@dataclass(frozen=True, kw_only=True)
class SummedBatch(_FunctionBatch):
    """A batch whose loss is the sum of one term for each episode, so that its micro-batches simply add up."""

    episode_loss: EpisodeLoss

    def loss(self, part: MicroBatch) -> Record:
        terms = [_scalar(self.episode_loss(logprobs, index)) for index, logprobs in self._by_episode(part).items()]
        return {"loss": torch.stack([term.to(part.scores.logprobs.device) for term in terms])}


@dataclass(frozen=True, kw_only=True)
class UnsplitBatch(_FunctionBatch):
    """A batch whose loss is any function of all its episodes, which must therefore fit in one micro-batch."""

    batch_loss: BatchLoss

    def loss(self, part: MicroBatch) -> Record:
        if len(logprobs := self._by_episode(part)) < len(self.episodes):
            raise SplitBatch
        return {"loss": _differentiable(self.batch_loss([logprobs[index] for index in sorted(logprobs)]))[None]}


def linearised(loss: BatchLoss, logprobs: Sequence[Tensor]) -> tuple[float, EpisodeLoss]:
    """Return the value of a loss at `logprobs`, and a sum over episodes that has the same gradient there.

    By the chain rule, the sum gives the model the gradient of the loss, however the episodes are split up.
    """
    leaves = [values.detach().requires_grad_() for values in logprobs]
    (value := _differentiable(loss(list(leaves)))).backward()
    slopes = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return value.item(), lambda values, index: torch.dot(values, slopes[index])


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(f"the loss must return a tensor with one value, and it returned {found}")
    return value.reshape(())


def _differentiable(value: Any) -> Tensor:
    if not _scalar(value).requires_grad:
        raise InputError("the loss has no gradient: compute it from the log-probs that it is given, without detaching")
    return _scalar(value)
