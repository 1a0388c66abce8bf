"""Computes the gradient of a batch's loss, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.errors import TrainingError
from grouptune.core.state import Metrics
from grouptune.engine.executor import Executor
from grouptune.engine.scoring.batch import LossBatch, MicroBatch, Record
from grouptune.engine.scoring.load_balancing import Balancing, Routing, WholeEpisode
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.engine.stopwatch import Stopwatch
from grouptune.models.patches.routers import recorded_router_logits


class BackwardPass:
    """Runs the forward and backward passes over all micro-batches of a batch, for one call of `forward_backward`."""

    def __init__(
        self,
        executor: Executor,
        batch: LossBatch,
        watch: Stopwatch,
        reference: Mapping[str, Tensor] | None = None,
        balancing: Balancing | None = None,
        scale: float = 1.0,  # of the loss, against underflow in fp16
    ) -> None:
        if balancing:
            batch = replace(batch, episodes=[WholeEpisode(**vars(episode)) for episode in batch.episodes])
        self._executor, self._batch, self._watch = executor, batch, watch
        self._reference, self._balancing, self._scale = reference, balancing, scale
        # The load-balancing loss has a gradient for tied groups too.
        self._trained = batch.unmasked() if balancing else batch.trained()
        self._tokens = sum(len(batch.episodes[index].context) for index in self._trained)
        self._is_on_policy = all(batch.episodes[i].weights_version == executor.weights_version for i in self._trained)
        self._adds_to_earlier = executor.weights.has_gradients

    def run(self) -> Metrics:
        """Add this worker's share of the gradient to the parameters, and return the metrics of the whole batch."""
        executor, balancing = self._executor, self._balancing
        executor.policy.model.train(self._batch.uses_dropout)
        if not self._trained:
            return {"loss": 0.0}
        loads: list[Tensor] = []
        if balancing and executor.workers.count > 1:
            with self._watch.stage("update"):
                loads = [*chain(*executor.on_each_worker(self._own_loads, self._undo))]
        parts = defaultdict(list)
        for own in chain(*executor.on_each_worker(partial(self._own_share, loads), self._undo)):
            for name, values in own.items():
                parts[name].append(values)
        record = {name: torch.cat(values) for name, values in parts.items()}
        shared = max(0.0, 1 - record.pop("computed").sum().item() / self._tokens)
        metrics = {"loss": record["loss"].sum().item(), "frac_tokens_shared": shared}
        if balancing:
            metrics["aux_loss"] = record.pop("aux_loss").sum().item()
            metrics["loss"] += balancing.coefficient * metrics["aux_loss"]
        members = record.pop("members").tolist()
        return metrics | self._batch.update_metrics(record) | self._batch.subset_metrics(record, members)

    def _undo(self) -> None:
        """Drop the partial gradients of an attempt that ran out of memory, so that it can start again."""
        executor = self._executor
        executor.weights.drop_gradients()
        executor.sampler.release_memory()
        if vision := executor.policy.vision:
            vision.tower.forget()
        if self._adds_to_earlier:
            executor.budget.size = max(1, executor.budget.size // 2)
            raise TrainingError(
                "The device ran out of memory, and the gradients since the last step are lost. "
                f"Repeat the calls since that step: they will now use {executor.budget}."
            )

    def _micro_batches(self, budget: int) -> list[list[int]]:
        """Return this worker's micro-batches, as lists of indices into the batch."""
        executor, batch, trained = self._executor, self._batch, self._trained
        episodes = [batch.episodes[index] for index in trained]
        # Reusing the sampler's activations saves more than an even split, and only its worker has the pictures.
        stays = (self._is_on_policy and executor.scorer.reuses_sampling) or any(item.images for item in episodes)
        owners = [batch.sampled_by[index] for index in trained] if stays and batch.sampled_by else []
        group_ids = [batch.group_ids[index] for index in trained] if batch.group_ids else []
        ample = None if self._balancing or batch.is_costly_to_split else executor.budget.ample
        parts = executor.own_micro_batches(episodes, budget, owners, group_ids, ample)
        return [[trained[place] for place in part] for part in parts]

    def _own_share(self, loads: list[Tensor], budget: int) -> list[Record]:
        """Run forward and backward over this worker's micro-batches, and return what the loss recorded of each.

        `loads` are the experts' loads in all workers' micro-batches. A worker that is alone measures them here.
        """
        executor, batch, balancing = self._executor, self._batch, self._balancing
        memberships = self._micro_batches(budget)
        parts = [[batch.episodes[index] for index in members] for members in memberships]
        last_use = {image: number for number, part in enumerate(parts) for episode in part for image in episode.images}
        if balancing and not loads and len(parts) > 1:
            with self._watch.stage("update"):
                loads = self._own_loads(budget)
        step_load = torch.stack(loads).sum(0) if loads else None

        references, records = self._reference_scores(parts), []
        executor.weights.start_gradients()
        for number, reference in enumerate(references):
            with self._watch.stage("update"):
                scores, routing = self._forward(batch, parts[number])
                if not parts[number]:
                    if (outputs := torch.cat([scores.logprobs, *scores.extras.values()])).requires_grad:
                        (outputs.sum() * 0).backward()
                    continue
                record = batch.loss(MicroBatch(memberships[number], scores, reference, self._is_on_policy))
                loss = record["loss"].sum()
                if balancing and routing:
                    record["aux_loss"] = balancing.loss(routing, step_load)[None]
                    loss = loss + balancing.coefficient * record["aux_loss"].sum()
                if loss.requires_grad:  # a frozen language model gives text alone no gradient
                    (loss * self._scale).backward()
                if vision := executor.policy.vision:
                    vision.tower.finish(image for image, last in last_use.items() if last == number)
            record |= {"computed": torch.tensor([scores.computed]), "members": torch.tensor(memberships[number])}
            records.append({name: values.detach().cpu() for name, values in record.items()})
        return records

    def _forward(self, batch: LossBatch, part: Sequence[Episode]) -> tuple[TokenScores, Routing | None]:
        """Score one micro-batch, and record its routers' logits if there is a load-balancing loss."""
        executor = self._executor
        if not self._balancing or not part:
            return executor.read(batch.read, part), None
        with recorded_router_logits(executor.policy.model) as logits:
            scores = executor.read(batch.read, part)
        shares = torch.from_numpy(executor.scorer.multiplicities(part) / self._tokens).float()
        return scores, Routing([values[: len(shares)] for values in logits], shares.to(scores.logprobs.device))

    @torch.no_grad()
    def _own_loads(self, budget: int) -> list[Tensor]:
        """Measure the experts' load in each of this worker's micro-batches. Every backward pass needs their sum."""
        assert self._balancing
        batch = replace(self._batch, diagnostics=False)
        parts = ([batch.episodes[index] for index in members] for members in self._micro_batches(budget))
        routings = (self._forward(batch, part)[1] for part in parts)
        return [self._balancing.load(routing).cpu() for routing in routings if routing]

    @torch.no_grad()
    def _reference_scores(self, parts: Sequence[Sequence[Episode]]) -> Sequence[TokenScores | None]:
        """Score all micro-batches with the reference first, so that its weights can borrow the gradients' memory."""
        batch = self._batch
        if self._reference is None or not batch.asks_for_reference:
            return [None] * len(parts)

        def read(scorer: Scorer, part: Sequence[Episode]) -> TokenScores:
            return scorer.score(part, batch.temperature, batch.diagnostics)

        with self._watch.stage("reference"), self._executor.on_reference(self._reference):
            return [self._executor.read(read, part) for part in parts]
