"""Scores a user's episodes, and computes the gradient of any function of their log-probs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.core.state import Metrics
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import LossBatch, MicroBatch, Record
from grouptune.engine.scoring.scorers import Reader, Scorer, TokenScores
from grouptune.loops.episodes import TextEpisode

ByIndex = Mapping[int, Tensor]  # by an episode's index: its log-probs, or a loss's derivatives with respect to them
# Some episodes' share of a loss, and its derivatives with respect to those of their log-probs that it uses.
Slopes = tuple[Tensor, ByIndex]


class Passes:
    """Runs the forward and backward passes of an `Engine`, and knows when they may reuse the sampler's work."""

    def __init__(self, engine: TokenEngine) -> None:
        self._engine, self._reuse = engine, ExitStack()
        self.is_in_loss = False  # the user's loss is running, perhaps between a forward pass and its backward pass
        self.forget_sampling()

    def forget_sampling(self) -> None:
        """Drop the activations and image features that sampling kept for the update, and make room for new ones."""
        self._reuse.close()
        self._latest: dict[int, TextEpisode] = {}  # by identity
        self._reuse.enter_context(self._engine.one_step())

    def note_sampled(self, episodes: Iterable[TextEpisode]) -> None:
        """Note the episodes whose activations the sampler has just kept."""
        self._latest = {id(episode): episode for episode in episodes}

    def logprobs(self, episodes: Sequence[TextEpisode], as_reference: bool = False) -> list[Tensor]:
        """Return each episode's log-probs on the device, without gradients."""
        engine = self._engine
        scores = engine.logprobs(episodes, self._read, as_reference=as_reference)
        if engine.policy.vision and not self.is_in_loss and not self._are_latest(episodes):
            engine.policy.vision.tower.forget()  # or a loop that only scores would keep every image
        return [each.logprobs.to(engine.backend.device) for each in scores]

    def add_sum(self, episodes: Sequence[TextEpisode], loss: Callable[[Tensor, int], Any]) -> float:
        """Add the gradient of a loss that has one term for each episode, and return the sum of the terms."""

        def total(logprobs: ByIndex) -> Tensor:
            return torch.stack([_scalar(loss(own, index)).to(own.device) for index, own in logprobs.items()]).sum()

        return self._add(episodes, partial(self._differentiate, total, 1))

    def add_whole(self, episodes: Sequence[TextEpisode], loss: Callable[[list[Tensor]], Any]) -> float:
        """Add the gradient of a loss that is any function of all the episodes' log-probs, and return its value."""
        engine, executor = self._engine, self._engine.executor

        def of_all(logprobs: ByIndex) -> Tensor:
            if len(logprobs) < len(episodes):
                raise _SplitBatch
            return _scalar(loss([logprobs[index] for index in range(len(episodes))]))

        differentiate, is_alone = partial(self._differentiate, of_all, engine.workers.count), engine.workers.count == 1
        if is_alone and len(executor.scorer.micro_batches(episodes, executor.budget.size)) == 1:
            with suppress(_SplitBatch):  # a lack of memory may yet split it
                return self._add(episodes, differentiate)
        if is_alone and executor.scorer.reuses_sampling and self._are_latest(episodes):  # the update reuses these
            current = [torch.tensor(episode.logprobs, device=engine.backend.device) for episode in episodes]
        else:
            current = self.logprobs(episodes)
        value, slopes = differentiate(dict(enumerate(current)))
        self._add(episodes, lambda _: (value, slopes))
        return value.item()

    def _add(self, episodes: Sequence[TextEpisode], slopes: Callable[[ByIndex], Slopes]) -> float:
        batch = _LinearisedBatch(episodes=episodes, weights=torch.ones(len(episodes)), reader=self._read, slopes=slopes)
        return self._engine.forward_backward(batch)["loss"]

    def _differentiate(self, loss: Callable[[ByIndex], Tensor], copies: int, logprobs: ByIndex) -> Slopes:
        """Return a user's loss on these log-probs, and its derivatives. `copies` workers compute the same loss."""
        leaves = {index: own.detach().requires_grad_() for index, own in logprobs.items()}
        self.is_in_loss = True
        try:
            value = loss({index: leaf.clone() for index, leaf in leaves.items()})  # which it may change in place
        finally:
            self.is_in_loss = False
        # A loss term on the weights themselves must be scaled for fp16, and shared among the workers that sum it.
        factor = self._engine.optimizer.loss_scale / copies
        with ExitStack() as hooks:
            for weight in self._engine.weights.parameters.values() if factor != 1 else ():
                hooks.enter_context(weight.register_hook(lambda gradient: gradient * factor))
            if value.requires_grad:
                value.backward()
        return value.detach(), {index: leaf.grad for index, leaf in leaves.items() if leaf.grad is not None}

    def _are_latest(self, episodes: Sequence[Episode]) -> bool:
        return all(id(episode) in self._latest for episode in episodes)

    def _read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        """Score a micro-batch, with each episode at its own temperature."""
        temperatures = [getattr(episode, "temperature", 1.0) for episode in episodes]
        if self._are_latest(episodes):
            return scorer.score(episodes, temperatures[0])
        # Another episode may have the same tokens as a new one, but not its log-probs.
        features = replace(scorer.features(episodes), are_samplers=False)
        first, *others = dict.fromkeys(temperatures)
        scores = scorer.score_features(features, episodes, first)
        for other in others:
            mask = [own == other for own, item in zip(temperatures, episodes, strict=True) for _ in item.loss_positions]
            own = scorer.score_features(features, episodes, other).logprobs
            scores = replace(scores, logprobs=own.where(torch.tensor(mask, device=own.device), scores.logprobs))
        return scores


class _SplitBatch(Exception):
    """Raised when a loss needs the whole batch, and the batch was split into micro-batches."""


@dataclass(frozen=True, kw_only=True)
class _LinearisedBatch(LossBatch):
    """A batch whose loss is the sum of each log-prob times the derivative of a user's loss with respect to it.

    By the chain rule, that gives the model the gradient of the user's loss, however the episodes are split up.
    """

    asks_for_reference, is_costly_to_split = False, True
    reader: Reader
    slopes: Callable[[ByIndex], Slopes]

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        return self.reader(scorer, episodes)

    def loss(self, part: MicroBatch) -> Record:
        logprobs, lengths = part.scores.logprobs, [len(self.episodes[index].loss_positions) for index in part.members]
        by_index = dict(zip(part.members, logprobs.split(lengths), strict=True))
        value, slopes = self.slopes(by_index)
        linear = logprobs * torch.cat([slopes.get(index, torch.zeros_like(own)) for index, own in by_index.items()])
        return {
            "loss": linear,
            "value": value[None],
            "used": torch.tensor([len(slopes)]),
        }

    def update_metrics(self, record: Record) -> Metrics:
        if not record["used"].any():
            raise InputError("the loss has no gradient: compute it from the log-probs that it is given, not detached")
        return {"loss": record["value"].sum().item()}


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(f"the loss must return a tensor with one value, and it returned {found}")
    return value.reshape(())
