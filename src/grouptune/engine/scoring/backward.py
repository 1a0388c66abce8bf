"""A batch -> gradients on the model's parameters, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics
from grouptune.engine.engine import Engine
from grouptune.engine.scoring.load_balancing import Balancing, Routing, WholeEpisode
from grouptune.engine.scoring.scorers import TokenScores
from grouptune.methods.protocol import Batch, MicroBatch, Record, Stopwatch
from grouptune.models.patches.routers import recorded_router_logits

Scale = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Updater:
    engine: Engine
    reference: Mapping[str, Tensor] | None = None  # a snapshot of the starting weights, if the method uses them
    balancing: Balancing | None = None

    def backward(self, batch: Batch, watch: Stopwatch, scale: Scale = lambda loss: loss) -> Metrics:
        """Add the gradient of this worker's share of `scale(loss)` to the parameters. The metrics are everyone's."""
        engine = self.engine
        engine.policy.model.train(batch.uses_dropout)
        if not (trained := self._trained(batch)):
            return {"loss": 0.0}
        loads: list[Tensor] = []
        if self.balancing:
            batch = replace(batch, episodes=[WholeEpisode(**vars(episode)) for episode in batch.episodes])
            if engine.workers.count > 1:
                with watch.stage("update"):
                    loads = [*chain(*engine.on_each_worker(partial(self._own_loads, batch), self._undo))]
        shares = engine.on_each_worker(partial(self._own_share, batch, loads, watch, scale), self._undo)
        parts = defaultdict(list)
        for name, values in (item for records in shares for record in records for item in record.items()):
            parts[name].append(values)
        record = {name: torch.cat(values) for name, values in parts.items()}
        computed, unshared = record.pop("computed").sum().item(), sum(len(batch.episodes[i].context) for i in trained)
        metrics = {"loss": record["loss"].sum().item(), "frac_tokens_shared": max(0.0, 1 - computed / unshared)}
        if self.balancing:
            metrics["aux_loss"] = record.pop("aux_loss").sum().item()
            metrics["loss"] += self.balancing.coefficient * metrics["aux_loss"]
        return metrics | batch.update_metrics(record)

    def _trained(self, batch: Batch) -> list[int]:
        """The episodes that are computed. The load-balancing loss has a gradient for tied groups too."""
        return batch.unmasked() if self.balancing else batch.trained()

    def _undo(self) -> None:
        self.engine.weights.drop_gradients()
        self.engine.sampler.release_memory()
        if vision := self.engine.policy.vision:
            vision.tower.forget()

    def _is_on_policy(self, batch: Batch) -> bool:
        return all(batch.episodes[i].weights_version == self.engine.weights_version for i in self._trained(batch))

    def _memberships(self, batch: Batch, budget: int) -> list[list[int]]:
        """This worker's micro-batches, as indices of the batch's episodes."""
        engine, trained = self.engine, self._trained(batch)
        episodes = [batch.episodes[index] for index in trained]
        # What the sampler has computed is worth more than an even split, and only its worker has the pictures.
        stays = (self._is_on_policy(batch) and engine.scorer.reuses_sampling) or any(item.images for item in episodes)
        owners = [batch.sampled_by[index] for index in trained] if stays and batch.sampled_by else []
        rows = [batch.group_ids[index] for index in trained] if batch.group_ids else []
        parts = engine.own_micro_batches(episodes, budget, owners, rows)
        return [[trained[place] for place in part] for part in parts]

    def _own_share(
        self, batch: Batch, loads: list[Tensor], watch: Stopwatch, scale: Scale, budget: int
    ) -> list[Record]:
        """`loads` are those of all workers' micro-batches. A worker that is alone finds them here, if it must."""
        engine, memberships, is_on_policy = self.engine, self._memberships(batch, budget), self._is_on_policy(batch)
        parts = [[batch.episodes[index] for index in members] for members in memberships]
        last_use = {image: number for number, part in enumerate(parts) for episode in part for image in episode.images}
        if self.balancing and not loads and len(parts) > 1:
            with watch.stage("update"):
                loads = self._own_loads(batch, budget)
        step_load = torch.stack(loads).sum(0) if loads else None

        references, records = self._reference_scores(batch, parts, watch), []
        engine.weights.start_gradients()
        for number, reference in enumerate(references):
            with watch.stage("update"):
                scores, routing = self._forward(batch, parts[number])
                if not parts[number]:
                    if (outputs := torch.cat([scores.logprobs, *scores.extras.values()])).requires_grad:
                        (outputs.sum() * 0).backward()
                    continue
                record = batch.loss(MicroBatch(memberships[number], scores, reference, is_on_policy))
                loss = record["loss"].sum()
                if self.balancing and routing:
                    record["aux_loss"] = self.balancing.loss(routing, step_load)[None]
                    loss = loss + self.balancing.coefficient * record["aux_loss"].sum()
                if loss.requires_grad:  # not for text alone, under a frozen language model
                    scale(loss).backward()
                if vision := engine.policy.vision:
                    vision.tower.finish(image for image, last in last_use.items() if last == number)
            record["computed"] = torch.tensor([scores.computed])
            records.append({name: values.detach().cpu() for name, values in record.items()})
        return records

    def _forward(self, batch: Batch, part: Sequence[Episode]) -> tuple[TokenScores, Routing | None]:
        """Score one micro-batch. It has a routing if there is a load-balancing loss, unless it is empty."""
        engine = self.engine
        if not self.balancing or not part:
            return engine.read(batch.read, part), None
        with recorded_router_logits(engine.policy.model) as logits:
            scores = engine.read(batch.read, part)
        step_tokens = sum(len(batch.episodes[index].context) for index in self._trained(batch))
        shares = torch.from_numpy(engine.scorer.multiplicities(part) / step_tokens).float().to(scores.logprobs.device)
        return scores, Routing([values[: len(shares)] for values in logits], shares)

    @torch.no_grad()
    def _own_loads(self, batch: Batch, budget: int) -> list[Tensor]:
        """The experts' load in each of this worker's micro-batches. The first backward pass needs the whole step's."""
        assert self.balancing
        parts = ([batch.episodes[index] for index in members] for members in self._memberships(batch, budget))
        routings = (self._forward(replace(batch, diagnostics=False), part)[1] for part in parts)
        return [self.balancing.load(routing).cpu() for routing in routings if routing]

    @torch.no_grad()
    def _reference_scores(
        self, batch: Batch, parts: Sequence[Sequence[Episode]], watch: Stopwatch
    ) -> Sequence[TokenScores | None]:
        """All of them come first, so that the reference's weights can take the memory that the gradients will need."""
        if self.reference is None or not batch.asks_for_reference:
            return [None] * len(parts)
        with watch.stage("reference"), self.engine.weights.restored(self.reference), self.engine.policy.as_reference():
            return [self.engine.forward(part, batch.temperature, batch.diagnostics) for part in parts]
