"""GRPO: sample a group of answers for each row, and weigh each answer against its group."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from grouptune.data.codec import Codec
from grouptune.data.examples import Examples
from grouptune.episodes import label_text
from grouptune.model.loading import ModelInfo
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.advantages import group_advantages, spread, standardised_total, tied, weighted_total
from grouptune.objectives.losses import Objective, token_weights
from grouptune.recipe.settings import Recipe
from grouptune.rewards.label import LabelReward
from grouptune.runlog.state import Metrics, TrainerState
from grouptune.training.budget import Budget
from grouptune.training.groups import Group, Rollout, joined
from grouptune.training.method import IMAGE_ROWS_AT_ONCE, Batch, Evaluation, Stopwatch
from grouptune.training.metrics import answer_metrics, conversation_metrics, recall_metrics, reward_metrics
from grouptune.training.rollouts import Rollouts
from grouptune.training.workers import Workers

USUAL_CONVERSATION = 1280  # tokens; a guess that sizes micro-batches, since observations are not known ahead


class Grpo:
    def __init__(
        self,
        recipe: Recipe,
        codec: Codec,
        info: ModelInfo,
        train: Examples | None,
        held_out: Examples | None,
        workers: Workers,
    ) -> None:
        self._recipe, self._train, self._held_out = recipe, train, held_out
        self._rollouts = Rollouts(recipe, codec, info, [source for source in (train, held_out) if source], workers)
        self._workers = workers.count
        self.rows: Sequence[int] = range(len(train.table) if train else 0)
        after_prompt = recipe.sampling.max_tokens
        if recipe.environment:
            after_prompt = max(after_prompt, USUAL_CONVERSATION)
        self.longest_episode = self._rollouts.longest_prompt + after_prompt
        self.vocabulary: int | None = max(codec.tokenizer.get_vocab().values()) + 1
        self.temperature = recipe.sampling.temperature
        self.objective = Objective(**{field.name: getattr(recipe.objective, field.name) for field in fields(Objective)})
        self.updates = recipe.objective.passes * recipe.objective.minibatches

    def collect(
        self, policy: Policy, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch, tape: Tape | None
    ) -> list[Batch]:
        with policy.gathered():
            return self._collect(policy, draws, state, watch, tape)

    def _collect(
        self, policy: Policy, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch, tape: Tape | None
    ) -> list[Batch]:
        assert self._train is not None
        settings, step = self._recipe.objective, state.global_step + 1
        if tape:
            tape.clear()
        run = partial(
            self._rollouts.run, size=self._recipe.sampling.group_size, temperature=self.temperature, tape=tape
        )
        first = run(policy, self._train, next(draws), state, watch, key=step)
        # Of the first draw only: resampling picks rows by their rewards, and would bias these.
        metrics = self._metrics(first) | {"frac_reward_zero_std": tied(first.totals).double().mean().item()}

        groups, is_tied, resampled = list(first.groups), tied(first.totals).tolist(), 0
        for attempt in range(settings.resample_tries):  # DAPO's dynamic sampling (arXiv:2503.14476)
            if not (places := [place for place, tie in enumerate(is_tied) if tie]):
                break
            more = run(policy, self._train, next(draws)[: len(places)], state, watch, key=f"{step}/{attempt}")
            for place, group, tie in zip(places, more.groups, tied(more.totals).tolist(), strict=False):
                groups[place], is_tied[place] = group, tie
            resampled += len(more.groups)
        if settings.resample_tries:
            metrics |= {"resampled_groups": resampled, "frac_tied_after_resampling": sum(is_tied) / len(groups)}

        advantages = self._advantages(groups)
        if self._recipe.run.diagnostics:
            metrics |= self._diagnostics(first, metrics, advantages)
        batches = self._batches(groups, advantages)
        return [
            replace(batches[0], metrics=metrics, samples=[g.saved for g in groups], tape=tape, fresh=True),
            *batches[1:],
        ]

    def evaluate(self, policy: Policy, state: TrainerState, budget: Budget, most: int | None = None) -> Evaluation:
        """Every evaluation uses the same random draws, so that they compare."""
        assert self._held_out is not None
        sampling, rows = self._recipe.sampling, range(len(self._held_out.table))[:most]
        run = partial(
            self._rollouts.run, size=sampling.eval_group_size, temperature=sampling.eval_temperature, key="eval"
        )
        at_once = self._workers * (
            IMAGE_ROWS_AT_ONCE if self._held_out.has_images else max(1, sampling.batch_size // sampling.eval_group_size)
        )
        parts = (rows[start : start + at_once] for start in rows[::at_once])
        in_parts = self._held_out.has_images or self._recipe.environment  # whose pictures and instances take memory
        with policy.gathered():
            rollout = joined(
                [
                    run(policy, self._held_out, part, state, Stopwatch(policy.device)).portable()
                    for part in (parts if in_parts else [rows])
                ]
            )
        metrics = self._metrics(rollout, with_errors=True)
        for values, (name, reward) in zip(rollout.scores.values.T, self._rollouts.rewards.items(), strict=True):
            if isinstance(reward, LabelReward):
                labels = [label_text(answer.prompt.row.get(reward.column)) for answer in rollout.answers]
                metrics |= recall_metrics(name, labels, values)
        return Evaluation(metrics, len(rows), [group.saved for group in rollout.groups])

    def _metrics(self, rollout: Rollout, with_errors: bool = False) -> Metrics:
        metrics = reward_metrics(list(self._rollouts.rewards), rollout.scores, rollout.totals, with_errors)
        metrics |= answer_metrics([answer for answer in rollout.answers if not answer.has_failed])
        return conversation_metrics(rollout.answers) | metrics if self._recipe.environment else metrics

    def _advantages(self, groups: Sequence[Group]) -> Tensor:
        settings, weights = self._recipe.objective, self._rollouts.reward_weights
        rewards = torch.stack([group.rewards for group in groups])
        if settings.standardise_each_reward:
            return group_advantages(standardised_total(rewards, weights), "batch", settings.baseline).flatten()
        return group_advantages(weighted_total(rewards, weights), settings.scale_rewards, settings.baseline).flatten()

    def _batches(self, groups: Sequence[Group], advantages: Tensor) -> list[Batch]:
        """One for each update that these groups serve."""
        settings = self._recipe.objective
        episodes = [episode for group in groups for episode in group.episodes]
        workers = [group.worker for group in groups for _ in group.episodes]
        masked = [settings.mask_truncated and episode.is_truncated for episode in episodes]
        lengths = torch.tensor([len(episode.chosen) for episode in episodes]).masked_fill(torch.tensor(masked), 0)
        weights = token_weights(settings.loss, lengths, self._recipe.most_tokens) * settings.minibatches
        # Rows are in a random order already, and cutting between groups keeps their prompts shared.
        batches = []
        for part in np.array_split(np.arange(len(episodes)), settings.minibatches):
            if settings.loss == "bnpo":
                weights[part] = token_weights("bnpo", lengths[part], self._recipe.most_tokens)
            own, by = [episodes[index] for index in part], [workers[index] for index in part]
            batches.append(Batch(own, weights[part], advantages[part], fresh=False, sampled_by=by))
        return batches * settings.passes

    def _diagnostics(self, rollout: Rollout, metrics: Metrics, advantages: Tensor) -> Metrics:
        return {
            "completion_length": metrics.get("completions/mean_length", 0.0),
            **{f"rewards/{name}": metrics[f"rewards/{name}/mean"] for name in self._rollouts.rewards},
            "group_reward_std": spread(rollout.totals).nanmean().item(),
            "advantages": advantages.mean().item(),
            "temperature": self.temperature,
        }
