"""GRPO: sample a group of answers for each row, and weigh each answer against its group."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from grouptune.data.codec import Codec
from grouptune.data.examples import Examples
from grouptune.episodes import Answer, Episode, Prompt, Stop, label_text
from grouptune.errors import InputError
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.advantages import group_advantages, tied, weighted_total
from grouptune.objectives.losses import token_weights
from grouptune.recipe.settings import Recipe
from grouptune.rewards.label import LabelReward
from grouptune.rewards.runner import RewardRunner, Scores
from grouptune.runlog.samples import SavedAnswer, SavedGroup
from grouptune.runlog.state import TrainerState
from grouptune.sampling.draft import Request, StopRules
from grouptune.sampling.draw import Distribution, random_key
from grouptune.sampling.sampler import sample
from grouptune.training.method import Batch, Evaluation, Stopwatch
from grouptune.training.metrics import answer_metrics, recall_metrics, reward_metrics

log = logging.getLogger(__name__)


class Grpo:
    def __init__(
        self,
        recipe: Recipe,
        codec: Codec,
        context_length: int | None,
        train: Examples | None,
        held_out: Examples | None,
    ) -> None:
        self._recipe, self._codec, self._context_length = recipe, codec, context_length
        self._train, self._held_out = train, held_out
        sampling = recipe.sampling
        self._distribution = Distribution(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self._stop_rules = StopRules(codec.stop_ids, [*sampling.stop, *codec.stop_strings], codec.decode)

        sources = [examples for examples in (train, held_out) if examples]
        tables = [examples.table for examples in sources]
        common_columns = [column for column in tables[0].columns if column in tables[-1].columns]
        self._runner = RewardRunner(recipe.rewards, tables, common_columns)
        self._label_rewards = {n: r for n, r in self._runner.rewards.items() if isinstance(r, LabelReward)}

        self.rows: Sequence[int] = range(len(train.table) if train else 0)
        self.longest_episode = max(map(self._check_rows, sources)) + sampling.max_tokens
        self.vocabulary: int | None = max(codec.tokenizer.get_vocab().values()) + 1
        self.temperature = sampling.temperature
        self.beta = recipe.objective.beta

    def collect(
        self, policy: Policy, rows: Sequence[int], state: TrainerState, watch: Stopwatch, tape: Tape | None
    ) -> Batch:
        assert self._train is not None
        sampling = self._recipe.sampling
        with watch.stage("sample"):
            step = state.global_step + 1
            answers = self._sample(policy, self._train, rows, sampling.group_size, self._distribution, step, tape)
        with watch.stage("reward"):
            scores = self._runner.score(answers, state)
        totals = self._totals(scores)
        by_group = totals.view(len(rows), sampling.group_size)
        episodes = [answer.episode for answer in answers]
        lengths = torch.tensor([len(episode.chosen) for episode in episodes])
        metrics = {
            **reward_metrics(list(self._runner.rewards), scores, totals),
            "frac_reward_zero_std": tied(by_group).double().mean().item(),
            **answer_metrics(episodes),
        }
        weights = token_weights(self._recipe.objective.loss, lengths, sampling.max_tokens)
        samples = self._saved(rows, answers, scores, totals)
        return Batch(episodes, weights, group_advantages(by_group).flatten(), metrics, samples, tape)

    def evaluate(self, policy: Policy, state: TrainerState, token_budget: int) -> Evaluation:
        """One answer for each row. Every evaluation uses the same random draws, so they compare."""
        assert self._held_out is not None
        rows = range(len(self._held_out.table))
        distribution = replace(self._distribution, temperature=self._recipe.sampling.eval_temperature)
        answers = self._sample(policy, self._held_out, rows, 1, distribution, "eval")
        scores = self._runner.score(answers, state)
        totals = self._totals(scores)
        metrics = reward_metrics(list(self._runner.rewards), scores, totals, with_errors=True)
        for values, name in zip(scores.values.T, self._runner.rewards, strict=True):
            if reward := self._label_rewards.get(name):
                labels = [label_text(answer.prompt.row.get(reward.column)) for answer in answers]
                metrics |= recall_metrics(name, labels, values)
        metrics |= answer_metrics([answer.episode for answer in answers])
        samples = self._saved(rows, answers, scores, totals)
        return Evaluation({f"eval_{name}": value for name, value in metrics.items()}, samples)

    def _check_rows(self, examples: Examples) -> int:
        """Find bad rows before the model is loaded. Returns the length of the longest prompt."""
        table = examples.table
        for name, reward in self._label_rewards.items():
            table.require(reward.column, f"the reward {name!r}")
            labels = [row.get(reward.column) for row in table]
            if several := [index for index, label in enumerate(labels) if isinstance(label, list | dict)]:
                raise InputError(f"{table.place(several[0])}: {reward.column!r} must be a single label")
            if empty := [index for index, label in enumerate(labels) if not label_text(label)]:
                if len(empty) == len(table):
                    raise InputError(f"{table.name}: the column {reward.column!r} is empty in every row")
                log.warning(
                    f"The reward {name!r} will not score {len(empty)} rows with an empty {reward.column!r}, "
                    f"the first at {table.place(empty[0])}."
                )
        limits = {"data.max_length": self._recipe.data.max_length}
        limits["the model's context"] = self._context_length and self._context_length - 1
        longest = 0
        for index in range(len(table)):
            length = len(examples.prompt(index).tokens)
            longest = max(longest, length)
            for name, limit in limits.items():
                if limit and length > limit:
                    raise InputError(f"{table.place(index)}: the prompt has {length} tokens; {name} allows {limit}")
        return longest

    def _sample(
        self,
        policy: Policy,
        examples: Examples,
        rows: Sequence[int],
        count: int,
        how: Distribution,
        step: int | str,
        tape: Tape | None = None,
    ) -> list[Answer]:
        sampling = self._recipe.sampling
        prompts, requests = [], []
        drawn: Counter[int] = Counter()  # a row that comes twice in a step gets new answers
        for row in rows:
            prompt = examples.prompt(row)
            room = self._context_length - len(prompt.tokens) if self._context_length else sampling.max_tokens
            for number in range(drawn[row], drawn[row] + count):
                key = random_key(self._recipe.seed, step, row, number)
                prompts.append(prompt)
                requests.append(Request(prompt.tokens, min(sampling.max_tokens, room), key))
            drawn[row] += count
        episodes = sample(policy, requests, how, self._stop_rules, sampling.batch_size, tape)
        return [self._answer(prompt, episode) for prompt, episode in zip(prompts, episodes, strict=True)]

    def _answer(self, prompt: Prompt, episode: Episode) -> Answer:
        text = self._codec.decode(episode.chosen_tokens)
        if episode.stop is Stop.STRING:  # the last token may run on past the string
            stops = [stop for stop in self._stop_rules.strings if stop in text]
            text = text[: min((text.index(stop) + len(stop) for stop in stops), default=None)]
            for turn_end in self._codec.stop_strings:
                text = text.removesuffix(turn_end)
        return Answer(prompt, episode, text)

    def _totals(self, scores: Scores) -> Tensor:
        # Leaving a failed reward out of the sum would count it as 0.
        return weighted_total(scores.values, self._runner.weights).masked_fill(scores.failed.any(-1), torch.nan)

    def _saved(
        self, rows: Sequence[int], answers: Sequence[Answer], scores: Scores, totals: Tensor
    ) -> list[SavedGroup]:
        extra = {name: values for name, values in scores.context.columns.items() if len(values) == len(answers)}
        saved = [
            SavedAnswer(
                answer.text,
                len(answer.episode.chosen),
                answer.episode.stop.value,
                totals[index].item(),
                dict(zip(self._runner.rewards, scores.values[index].tolist(), strict=True)),
                {name: values[index] for name, values in extra.items()},
            )
            for index, answer in enumerate(answers)
        ]
        size = len(answers) // len(rows)
        return [
            SavedGroup(row, answers[place * size].prompt.content, saved[place * size : (place + 1) * size])
            for place, row in enumerate(rows)
        ]
