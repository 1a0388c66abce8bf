"""GRPO: sample a group of answers for each row, and weigh each answer against its group."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grouptune.core.episodes import Episode, Image, label_text
from grouptune.core.samples import GroupRewards
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.sources.generated import EndlessTable
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.scoring.scorers import TokenScores, sampled_logprobs
from grouptune.methods.grpo.advantages import group_advantages, spread, standardised_total, tied, weighted_total
from grouptune.methods.grpo.baselines import reward_baselines
from grouptune.methods.grpo.batch import GrpoBatch
from grouptune.methods.grpo.custom import CustomAdvantages, CustomLoss
from grouptune.methods.grpo.entropy import EntropyBatch
from grouptune.methods.grpo.losses import LOSSES, PolicyLoss
from grouptune.methods.grpo.metrics import (
    answer_metrics,
    conversation_metrics,
    part_errors,
    recall_metrics,
    reward_metrics,
)
from grouptune.methods.protocol import IMAGE_ROWS_AT_ONCE, Batch, Engine, Evaluation, MicroBatch, Ranks, Stopwatch
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.recipe.settings import Recipe
from grouptune.rewards.builtin.label import LabelReward
from grouptune.rollouts.custom import rescored
from grouptune.rollouts.groups import Group, Rollout, joined
from grouptune.rollouts.sampled import Rollouts

SURER = 0.5  # the share of the temperature that acts out a policy that has learned
USUAL_CONVERSATION = 1280  # tokens; a guess that sizes micro-batches, since observations are not known ahead


class Grpo:
    uses_sampler = True
    batch_type = GrpoBatch

    def __init__(
        self,
        recipe: Recipe,
        codec: Codec,
        info: ModelInfo,
        train: Examples | None,
        held_out: Examples | None,
        workers: Ranks,
    ) -> None:
        self._recipe, self._train, self._held_out = recipe, train, held_out
        self._rollouts = Rollouts(recipe, codec, info, [source for source in (train, held_out) if source], workers)
        self._workers = workers
        self.rows: Sequence[int] = range(len(train.table) if train else 0)
        after_prompt = recipe.sampling.max_tokens
        if recipe.environment:
            after_prompt = max(after_prompt, USUAL_CONVERSATION)
        self.longest_episode = self._rollouts.longest_prompt + after_prompt
        self.vocabulary: int | None = max(codec.tokenizer.get_vocab().values()) + 1
        self._temperature = recipe.sampling.temperature
        objective, importer = recipe.objective, self._rollouts.importer
        if objective.sampler_correction == "auto" and recipe.extras.rollout:
            objective = objective.model_copy(update={"sampler_correction": "token_truncate"})
        self._objective = objective
        self.updates = objective.passes * objective.minibatches
        self.uses_reference, self._custom_loss = objective.beta > 0, None
        if not (isinstance(objective.loss, str) and objective.loss in LOSSES):
            function = CustomLoss(objective.loss, importer)
            self._custom_loss = PolicyLoss(function)
            self.uses_reference |= "reference_logprobs" in function.parameters
        self._loss = self._custom_loss or LOSSES[str(objective.loss)]
        self._custom_advantages = CustomAdvantages(objective.advantages, importer) if objective.advantages else None

    def collect(
        self, engine: Engine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        with engine.sampling() as sampler:
            groups, drawn, metrics = self._draw_groups(sampler, draws, state, watch)
        if self._recipe.extras.rollout:
            with watch.stage("sample"):
                scored = iter(rescored(engine, [e for group in groups for e in group.episodes], self._temperature))
            groups = [replace(group, episodes=[next(scored) for _ in group.episodes]) for group in groups]
            metrics["entropy"] = fmean(value for group in groups for e in group.episodes for value in e.entropies)
        batches, own_metrics = self._minibatches(engine, groups, watch)
        if self._recipe.run.diagnostics:
            metrics |= self._diagnostics(drawn[0], metrics, torch.cat([batch.advantages for batch in batches]))
        samples, by_row = [group.saved for group in groups], self._rewards_by_row(drawn)
        first = replace(
            batches[0], old_logprobs=None, metrics=metrics | own_metrics, samples=samples, rewards_by_row=by_row
        )
        if self.updates == 1:
            return [first]
        is_reused = self._objective.passes > 1
        with watch.stage("reference"):
            batches = [batch.with_old_logprobs(engine) if n or is_reused else batch for n, batch in enumerate(batches)]
        return [first, *(batches * self._objective.passes)[1:]]

    @property
    def rollouts(self) -> Rollouts:
        """For answering rows outside a step or an evaluation."""
        return self._rollouts

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> Batch:
        weights, advantages = (torch.tensor(saved[key], dtype=torch.float64) for key in ("weights", "advantages"))
        old = {place: torch.tensor(own) for place, own in enumerate(saved["old_logprobs"]) if own is not None}
        return replace(self._batch(episodes, weights, advantages), old_logprobs=old)

    def late_in_training(self) -> "Grpo":
        """A policy that has learned is surer, and answers that are alike cost less."""
        surer = copy.copy(self)
        surer._temperature *= SURER
        return surer

    def _draw_groups(
        self, sampler: Sampler, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> tuple[list[Group], list[Rollout], Metrics]:
        assert self._train is not None
        settings, step = self._recipe.objective, state.global_step + 1
        run = partial(self._rollouts.run, size=self._recipe.sampling.group_size, temperature=self._temperature)
        first = run(sampler, self._train, next(draws), state, watch, key=step)
        # Of the first draw only: resampling picks rows by their rewards, and would bias these.
        metrics = self._metrics(first) | {"frac_reward_zero_std": tied(first.totals).double().mean().item()}

        groups, is_tied, resampled = list(first.groups), tied(first.totals).tolist(), 0
        drawn = [first]
        for attempt in range(settings.resample_tries):  # DAPO's dynamic sampling (arXiv:2503.14476)
            if not (places := [place for place, tie in enumerate(is_tied) if tie]):
                break
            more = run(sampler, self._train, next(draws)[: len(places)], state, watch, key=f"{step}/{attempt}")
            for place, group, tie in zip(places, more.groups, tied(more.totals).tolist(), strict=False):
                groups[place], is_tied[place] = group, tie
            resampled += len(more.groups)
            drawn.append(more)
        if settings.resample_tries:
            metrics |= {"resampled_groups": resampled, "frac_tied_after_resampling": sum(is_tied) / len(groups)}
        return groups, drawn, metrics

    def _minibatches(
        self, engine: Engine, groups: Sequence[Group], watch: Stopwatch
    ) -> tuple[list[GrpoBatch], Metrics]:
        """Return the batches of one pass over the groups, and any metrics that came with their advantages."""
        return self._split(groups, self._advantages(groups)), {}

    def _rewards_by_row(self, drawn: Sequence[Rollout]) -> list[GroupRewards]:
        """Empty if rows never come back, or are only placeholders for an environment's seeds."""
        assert self._train is not None
        if self._recipe.data.train is None or isinstance(self._train.table, EndlessTable):
            return []
        return [
            (group.saved.row, totals)
            for rollout in drawn
            for group, totals in zip(rollout.groups, rollout.totals.tolist(), strict=True)
        ]

    def evaluate(self, engine: Engine, state: TrainerState, most: int | None = None) -> Evaluation:
        """Every evaluation uses the same random draws, so that they compare."""
        assert self._held_out is not None
        sampling, rows = self._recipe.sampling, range(len(self._held_out.table))[:most]
        run = partial(
            self._rollouts.run, size=sampling.eval_group_size, temperature=sampling.eval_temperature, key="eval"
        )
        at_once = self._workers.count * (
            IMAGE_ROWS_AT_ONCE if self._held_out.has_images else max(1, sampling.batch_size // sampling.eval_group_size)
        )
        parts = (rows[start : start + at_once] for start in rows[::at_once])
        in_parts = self._held_out.has_images or self._recipe.environment  # whose pictures and instances take memory
        with engine.sampling() as sampler:
            rollout = joined(
                [
                    run(sampler, self._held_out, part, state, Stopwatch(engine.backend)).for_other_ranks()
                    for part in (parts if in_parts else [rows])
                ]
            )
        metrics = self._metrics(rollout, with_errors=True)
        if self._recipe.extras.evaluates_loss:
            metrics |= self._held_out_loss(engine, rollout.groups)
        for values, (name, reward) in zip(rollout.scores.values.T, self._rollouts.rewards.items(), strict=True):
            if isinstance(reward, LabelReward):
                labels = [label_text(answer.prompt.row.get(reward.column)) for answer in rollout.answers]
                metrics |= recall_metrics(name, labels, values)
        metrics |= reward_baselines(self._recipe, self._rollouts, self._held_out, self._workers, engine, state, rollout)
        return Evaluation(metrics, len(rows), [group.saved for group in rollout.groups])

    def _held_out_loss(self, engine: Engine, groups: Sequence[Group]) -> Metrics:
        """The loss and the KL that an update on these groups would log, without any entropy term.

        The sampler's log-probs stand for the policy's, so only a KL penalty costs a pass.
        """
        assert self._held_out is not None
        episodes, temperature = [e for group in groups for e in group.episodes], self._recipe.sampling.eval_temperature
        if self._recipe.extras.rollout:
            episodes = rescored(engine, [replace(e, logprobs=()) for e in episodes], temperature)
        entropy = {"entropy": fmean([value for episode in episodes for value in episode.entropies] or [0.0])}
        weights = self._loss.token_weights(self._lengths(episodes), self._recipe.max_episode_tokens)
        batch = GrpoBatch(
            episodes=episodes,
            weights=weights,
            advantages=self._advantages(groups),
            objective=self._objective,
            custom_loss=self._custom_loss,
        )
        if not (counted := [episodes[place] for place in batch.unmasked()]):
            return {"loss": 0.0, **entropy}
        reference = None
        if self.uses_reference:
            with_pictures = [replace(e, images=self._pictures(e.images[0].row)) if e.images else e for e in counted]
            read = engine.read_each(
                lambda scorer, part: scorer.score(part, temperature), with_pictures, as_reference=True
            )
            reference = TokenScores.joined(read)
        scores = TokenScores(sampled_logprobs(counted, torch.device("cpu")), computed=0, are_samplers=True)
        record = batch.loss(MicroBatch(batch.unmasked(), scores, reference, is_on_policy=True))
        return {"loss": record["loss"].sum().item(), **entropy} | batch.update_metrics(record)

    def _pictures(self, row: int) -> tuple[Image, ...]:
        """Those of a held-out row. Its episodes have let go of them."""
        assert self._held_out is not None
        if self._recipe.environment:
            return self._held_out.opening(row, [{"role": "user", "content": ""}], ()).images
        return self._held_out.prompt(row).images

    def _lengths(self, episodes: Sequence[Episode]) -> Tensor:
        """The number of each episode's tokens that count."""
        masks = self._recipe.objective.mask_truncated
        return torch.tensor(
            [0 if masks and episode.is_truncated else len(episode.loss_positions) for episode in episodes]
        )

    def _metrics(self, rollout: Rollout, with_errors: bool = False) -> Metrics:
        metrics = reward_metrics(list(self._rollouts.rewards), rollout.scores, rollout.totals, with_errors)
        metrics |= answer_metrics([answer for answer in rollout.answers if not answer.has_failed])
        if not self._recipe.environment:
            return metrics
        of_episodes = conversation_metrics(rollout.answers) | (part_errors(rollout) if with_errors else {})
        return metrics | {name: value for name, value in of_episodes.items() if name not in metrics}

    def _advantages(self, groups: Sequence[Group]) -> Tensor:
        settings, weights = self._recipe.objective, self._rollouts.reward_weights
        rewards = torch.stack([group.rewards for group in groups])
        if self._custom_advantages:
            by_name = dict(zip(self._rollouts.rewards, rewards.unbind(-1), strict=True))
            lengths = torch.tensor([[len(episode.loss_positions) for episode in group.episodes] for group in groups])
            return self._custom_advantages(weighted_total(rewards, weights), by_name, lengths).flatten()
        if settings.standardise_each_reward:
            return group_advantages(standardised_total(rewards, weights), "batch", settings.baseline).flatten()
        return group_advantages(weighted_total(rewards, weights), settings.scale_rewards, settings.baseline).flatten()

    def _split(self, groups: Sequence[Group], advantages: Tensor) -> list[GrpoBatch]:
        """Cut the groups' episodes into the minibatches of one pass."""
        settings = self._recipe.objective
        episodes = [episode for group in groups for episode in group.episodes]
        workers = [group.worker for group in groups for _ in group.episodes]
        lengths = self._lengths(episodes)
        weights = self._loss.token_weights(lengths, self._recipe.max_episode_tokens) * settings.minibatches
        # Rows are in a random order already, and cutting between groups keeps their prompts shared.
        batches = []
        for part in np.array_split(np.arange(len(episodes)), settings.minibatches):
            if settings.loss == "bnpo":
                weights[part] = self._loss.token_weights(lengths[part], self._recipe.max_episode_tokens)
            own, by = [episodes[index] for index in part], [workers[index] for index in part]
            batches.append(replace(self._batch(own, weights[part], advantages[part]), sampled_by=by))
        return batches

    def _batch(self, episodes: Sequence[Episode], weights: Tensor, advantages: Tensor) -> GrpoBatch:
        extras = self._recipe.extras
        uses_entropy = extras.has_entropy_bonus or extras.top_entropy_quantile < 1
        kind: Callable[..., GrpoBatch] = partial(EntropyBatch, settings=extras) if uses_entropy else self.batch_type
        return kind(
            episodes=episodes,
            weights=weights,
            advantages=advantages,
            objective=self._objective,
            custom_loss=self._custom_loss,
            temperature=self._temperature,
            diagnostics=self._recipe.run.diagnostics,
        )

    def _diagnostics(self, rollout: Rollout, metrics: Metrics, advantages: Tensor) -> Metrics:
        return {
            "completion_length": metrics.get("completions/mean_length", 0.0),
            **{f"rewards/{name}": metrics[f"rewards/{name}/mean"] for name in self._rollouts.rewards},
            "group_reward_std": spread(rollout.totals).nanmean().item(),
            "advantages": advantages.mean().item(),
            "temperature": self._temperature,
        }
