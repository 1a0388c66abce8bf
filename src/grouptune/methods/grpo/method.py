"""GRPO: sample a group of answers for each row, and weigh each answer against its group."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.samples import GroupRewards
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tasks import TaskRow, by_task
from grouptune.data.layouts.examples import Examples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.grpo.advantages import group_advantages, spread, standardised_total, tied, weighted_total
from grouptune.methods.grpo.batch import GrpoBatch
from grouptune.methods.grpo.custom import CustomAdvantages, CustomLoss
from grouptune.methods.grpo.entropy import EntropyBatch
from grouptune.methods.grpo.losses import LOSSES, PolicyLoss
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.methods.protocol import Batch, Method, Setup, TaskSetup
from grouptune.rollouts.groups import Drawn, Group, Rollout
from grouptune.rollouts.tasks import Task

SURER = 0.5  # a dry run multiplies the temperature by this, to imitate a policy that has learned


class Grpo(Method[Examples]):
    """Train with GRPO: sample groups of answers, turn their rewards into advantages, and make the updates' batches."""

    batch_type = GrpoBatch

    def __init__(self, setup: Setup[Examples], objective: ObjectiveSettings) -> None:
        super().__init__(setup)
        assert setup.rollouts is not None
        self._rollouts = rollouts = setup.rollouts
        if objective.sampler_correction == "auto" and (rollouts.sampling.rollout or rollouts.sampling.max_staleness):
            objective = objective.model_copy(update={"sampler_correction": "token_truncate"})
        self._objective, self._temperature = objective, setup.temperature
        self.vocabulary, self.updates = setup.tokenizer_size, objective.passes * objective.minibatches
        self.uses_reference, own_loss = objective.beta > 0, None
        if not (isinstance(objective.loss, str) and objective.loss in LOSSES):
            own_loss = PolicyLoss(function := CustomLoss(objective.loss, rollouts.importer))
            self.uses_reference |= "reference_logprobs" in function.parameters
        self._custom_loss, own_advantages = own_loss, objective.advantages
        self._custom_advantages = CustomAdvantages(own_advantages, rollouts.importer) if own_advantages else None
        kind = EntropyBatch if objective.has_entropy_bonus or objective.top_entropy_quantile < 1 else self.batch_type
        self._new_batch: Callable[..., GrpoBatch] = partial(
            kind,
            objective=objective,
            custom_loss=own_loss,
            temperature=setup.temperature,
            diagnostics=setup.diagnostics,
        )

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[TaskRow]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        groups, drawn, metrics = self._draw_groups(engine, draws, state, watch)
        batches, own_metrics = self._minibatches(engine, groups, watch)
        metrics |= own_metrics
        if self._rollouts.sampling.max_staleness:
            metrics |= _staleness(groups, engine.weights_version)
        if self.setup.diagnostics:
            advantages = torch.cat([batch.advantages for batch in batches])
            metrics |= {"advantages": advantages.mean().item(), "temperature": self._temperature}
        samples, by_row = [group.saved for group in groups], self._rewards_by_row(drawn)
        first = replace(batches[0], old_logprobs=None, metrics=metrics, samples=samples, rewards_by_row=by_row)
        if self.updates == 1:
            return [first]
        is_reused = self._objective.passes > 1
        with watch.stage("reference"):
            batches = [batch.with_old_logprobs(engine) if n or is_reused else batch for n, batch in enumerate(batches)]
        return [first, *(batches * self._objective.passes)[1:]]

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> Batch:
        weights, advantages = (torch.tensor(saved[key], dtype=torch.float64) for key in ("weights", "advantages"))
        old = {place: torch.tensor(own) for place, own in enumerate(saved["old_logprobs"]) if own is not None}
        return self._new_batch(episodes=episodes, weights=weights, advantages=advantages, old_logprobs=old)

    def late_in_training(self) -> Self:
        surer = copy.copy(self)  # a trained policy's answers are more alike, and so cost less
        surer._temperature *= SURER
        surer._new_batch = partial(self._new_batch, temperature=surer._temperature)
        return surer

    def _draw_groups(
        self, engine: TokenEngine, draws: Iterator[Sequence[TaskRow]], state: TrainerState, watch: Stopwatch
    ) -> tuple[list[Group], list[Drawn], Metrics]:
        """Sample a step's groups, resampling tied ones if asked. Return the groups, all draws and the metrics."""
        tries, step = self._objective.resample_tries, state.global_step + 1
        drawn = [first := self._rollouts.run_step(engine, next(draws), state, watch, self._temperature)]
        # Of the first draw only: resampling picks rows by their rewards, and would bias these.
        groups, metrics = list(first.groups), first.metrics(self._training_metrics)
        for attempt in range(tries):  # DAPO's dynamic sampling (arXiv:2503.14476)
            if not (places := [place for place, group in enumerate(groups) if tied(group.totals)]):
                break
            # A tied group is replaced by one of its own task, so that the tasks keep their shares.
            spare = {task: iter(rows) for task, rows in by_task(next(draws)).items()}
            rows = [TaskRow(task := groups[place].task, next(spare[task])) for place in places]
            drawn.append(more := self._rollouts.run(engine, rows, state, watch, f"{step}/{attempt}", self._temperature))
            for place, group in zip(places, more.groups, strict=True):
                groups[place] = group
        if tries:
            resampled, still_tied = sum(len(each.groups) for each in drawn[1:]), [bool(tied(g.totals)) for g in groups]
            metrics |= {"resampled_groups": resampled, "frac_tied_after_resampling": fmean(still_tied)}
        return groups, drawn, metrics

    def _training_metrics(self, name: str, rollout: Rollout) -> Metrics:
        """Summarise one task's part of a step's answers."""
        task = self._rollouts.tasks[name]
        metrics = task.metrics(rollout) | _entropy(rollout)
        metrics["frac_reward_zero_std"] = fmean(tied(rollout.totals).tolist())
        if self.setup.diagnostics:
            metrics["completion_length"] = metrics.get("completions/mean_length", 0.0)
            logged = [reward for reward in task.rewards if reward != rollout.unused_reward]
            metrics |= {f"rewards/{reward}": metrics[f"rewards/{reward}/mean"] for reward in logged}
            metrics["group_reward_std"] = spread(rollout.totals).nanmean().item()
        return metrics

    def _minibatches(
        self, engine: TokenEngine, groups: Sequence[Group], watch: Stopwatch
    ) -> tuple[list[GrpoBatch], Metrics]:
        """Compute the groups' advantages, and return their minibatches for one pass, with any further metrics."""
        return self._split(self._new_batch, groups, self._advantages(groups), self._objective.minibatches), {}

    def _advantages(self, groups: Sequence[Group]) -> Tensor:
        """Return the advantage of each answer, in the order of the groups."""
        return task_by_task(groups, lambda places: self._task_advantages([groups[place] for place in places])).flatten()

    def _task_advantages(self, groups: Sequence[Group]) -> Tensor:
        """Return the advantages of some groups of one task, with the shape [groups, answers]."""
        task = self._rollouts.tasks[groups[0].task]
        settings, weights = self._objective, task.reward_weights
        rewards = torch.stack([group.rewards for group in groups])
        if self._custom_advantages:
            by_name = dict(zip(task.rewards, rewards.unbind(-1), strict=True))
            lengths = torch.tensor([[len(episode.loss_positions) for episode in group.episodes] for group in groups])
            return self._custom_advantages(weighted_total(rewards, weights), by_name, lengths)
        if settings.standardise_each_reward:
            return group_advantages(standardised_total(rewards, weights), "batch", settings.baseline)
        return group_advantages(weighted_total(rewards, weights), settings.scale_rewards, settings.baseline)

    def _split(
        self, new_batch: Callable[..., GrpoBatch], groups: Sequence[Group], advantages: Tensor, count: int
    ) -> list[GrpoBatch]:
        """Weight the groups' episodes for the loss, and cut them into `count` batches."""
        objective, cap = self._objective, max(task.max_episode_tokens for task in self._rollouts.tasks.values())
        loss = self._custom_loss or LOSSES[str(objective.loss)]
        episodes = [episode for group in groups for episode in group.episodes]
        rows = [number for number, group in enumerate(groups) for _ in group.episodes]
        masks = objective.mask_truncated
        lengths = torch.tensor([0 if masks and item.is_truncated else len(item.loss_positions) for item in episodes])
        weights, batches = loss.token_weights(lengths, cap) * count, []
        # Rows are in a random order already, and cutting between groups keeps their prompts shared.
        for part in np.array_split(np.arange(len(episodes)), count):
            own_weights = loss.token_weights(lengths[part], cap) if objective.loss == "bnpo" else weights[part]
            own, row_ids = [episodes[index] for index in part], [rows[index] for index in part]
            batch = new_batch(episodes=own, weights=own_weights, advantages=advantages[part], row_ids=row_ids)
            workers, tasks = [groups[row].worker for row in row_ids], [groups[row].task for row in row_ids]
            batches.append(replace(batch, sampled_by=workers, tasks=tasks))
        return batches

    def _held_out_batch(
        self, engine: TokenEngine, task: TaskSetup[Examples], rows: Sequence[int], rollout: Rollout | None
    ) -> Batch | None:
        if not (self._objective.eval_loss and rollout):
            return None
        plain = self._objective.model_copy(update={"sampler_correction": "none"})  # and no entropy term either
        temperature = self._rollouts.sampling.eval_temperature or 1.0
        new_batch = partial(GrpoBatch, objective=plain, custom_loss=self._custom_loss, temperature=temperature)
        return self._split(new_batch, rollout.groups, self._advantages(rollout.groups), 1)[0]

    def _answer_metrics(self, task: Task, rollout: Rollout) -> Metrics:
        return super()._answer_metrics(task, rollout) | _entropy(rollout)

    def _rewards_by_row(self, drawn: Sequence[Drawn]) -> dict[str, list[GroupRewards]]:
        """Return each task's drawn rows with their answers' total rewards, unless its rows are never drawn twice."""
        groups = (group for each in drawn for group in each.groups if self.setup.tasks[group.task].rows_recur)
        return by_task((group.task, (group.saved.row, group.totals.tolist())) for group in groups)


def task_by_task(groups: Sequence[Group], compute: Callable[[list[int]], Tensor]) -> Tensor:
    """Call `compute` with the places of each task's groups, and put its rows of values in the order of the groups.

    Statistics of a whole step are thus taken within a task, and one task's scale of rewards cannot affect another.
    """
    places = by_task((group.task, place) for place, group in enumerate(groups)).values()
    order = torch.tensor([place for own in places for place in own]).argsort()
    return torch.cat([compute(own) for own in places])[order]


def _staleness(groups: Sequence[Group], version: int) -> Metrics:
    """Return the mean and the largest number of steps that the policy has taken since it sampled a token."""
    ages = [version - own for group in groups for episode in group.episodes for own in episode.weights_versions]
    return {"staleness/mean": fmean(ages), "staleness/max": max(ages)} if ages else {}


def _entropy(rollout: Rollout) -> Metrics:
    """Return the policy's mean entropy over the sampled tokens, as a metric. Failed episodes are left out."""
    values = [value for answer in rollout.answers if not answer.has_failed for value in answer.episode.entropies]
    return {"entropy": fmean(values)} if values else {}
