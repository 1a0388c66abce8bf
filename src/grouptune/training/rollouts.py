"""Rows -> groups of sampled answers with their rewards."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grouptune.data.codec import Codec
from grouptune.data.examples import Examples
from grouptune.episodes import Answer, Episode, Prompt, Stop, label_text
from grouptune.errors import InputError
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.advantages import weighted_total
from grouptune.recipe.settings import Recipe
from grouptune.rewards.boxes import BoxReward
from grouptune.rewards.label import LabelReward
from grouptune.rewards.maths import MathReward
from grouptune.rewards.protocol import Context
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner, Scores
from grouptune.runlog.samples import SHOWN_GROUPS, SavedAnswer, SavedGroup
from grouptune.runlog.state import TrainerState
from grouptune.sampling.draft import Request, StopRules
from grouptune.sampling.draw import Distribution, random_key
from grouptune.sampling.sampler import sample
from grouptune.training.method import Stopwatch
from grouptune.training.previews import fractions, thumbnail

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    episodes: Sequence[Episode]
    rewards: Tensor  # [answers, functions]; all NaN for an answer on which one of them raised
    saved: SavedGroup


@dataclass(frozen=True)
class Rollout:
    groups: Sequence[Group]
    answers: Sequence[Answer]
    scores: Scores
    totals: Tensor  # [groups, answers]


def joined(parts: Iterable[Rollout]) -> Rollout:
    """For evaluation. It lets go of each part's episodes and pictures before it asks for the next."""
    groups: list[Group] = []
    answers, scores, totals, context = [], [], [], Context()
    for part in parts:
        for group in part.groups:
            saved = group.saved if len(groups) < SHOWN_GROUPS else replace(group.saved, images=[])
            groups.append(Group((), group.rewards, saved))
        for answer in part.answers:
            row = {name: value for name, value in answer.prompt.row.items() if isinstance(value, str | int | float)}
            answers.append(
                Answer(replace(answer.prompt, row=row, images=()), replace(answer.episode, images=()), answer.text)
            )
        for name, values in part.scores.context.metrics.items():
            context.metrics.setdefault(name, []).extend(values)
        scores.append(part.scores)
        totals.append(part.totals)
    merged = Scores(torch.cat([own.values for own in scores]), torch.cat([own.failed for own in scores]), context)
    return Rollout(groups, answers, merged, torch.cat(totals))


class Rollouts:
    def __init__(self, recipe: Recipe, codec: Codec, context_length: int | None, sources: Sequence[Examples]) -> None:
        self._recipe, self._codec, self._context_length = recipe, codec, context_length
        self._stop_rules = StopRules(codec.stop_ids, [*recipe.sampling.stop, *codec.stop_strings], codec.decode)
        tables = [examples.table for examples in sources]
        common_columns = [column for column in tables[0].columns if column in tables[-1].columns]
        self.rewards = build_rewards(recipe.rewards, tables, common_columns, recipe.sampling.max_tokens)
        self.reward_weights = torch.tensor([reward.weight for reward in recipe.rewards], dtype=torch.float64)
        self._box_rewards = [reward for reward in self.rewards.values() if isinstance(reward, BoxReward)]
        self._runner = RewardRunner(self.rewards)
        self.longest_prompt = max(map(self._check_rows, sources))

    def run(
        self,
        policy: Policy,
        examples: Examples,
        rows: Sequence[int],
        state: TrainerState,
        watch: Stopwatch,
        *,
        size: int,
        temperature: float,
        key: int | str,
        tape: Tape | None = None,
    ) -> Rollout:
        sampling = self._recipe.sampling
        prompts, requests = [], []
        drawn: Counter[int] = Counter()  # a row that comes twice gets new answers
        with watch.stage("sample"):
            for row in rows:
                prompt = examples.prompt(row)
                room = self._context_length - len(prompt.tokens) if self._context_length else sampling.max_tokens
                for number in range(drawn[row], drawn[row] + size):
                    own_key = random_key(self._recipe.seed, key, row, number)
                    prompts.append(prompt)
                    requests.append(Request(prompt.tokens, min(sampling.max_tokens, room), own_key, prompt.images))
                drawn[row] += size
            how = Distribution(temperature, sampling.top_k, sampling.top_p, sampling.min_p)
            episodes = sample(policy, requests, how, self._stop_rules, sampling.batch_size, tape)
            answers = [self._answer(prompt, episode) for prompt, episode in zip(prompts, episodes, strict=True)]
        with watch.stage("reward"):
            scores = self._runner.score(answers, state)

        rewards = scores.usable
        totals = weighted_total(rewards, self.reward_weights)
        saved = self._saved(answers, scores, totals)
        spans = [slice(start, start + size) for start in range(0, len(answers), size)]
        groups = [
            Group(episodes[span], rewards[span], _saved_group(row, prompts[span.start], saved[span], number))
            for number, (row, span) in enumerate(zip(rows, spans, strict=True))
        ]
        return Rollout(groups, answers, scores, totals.view(len(rows), size))

    def _check_rows(self, examples: Examples) -> int:
        """Find bad rows before the model is loaded. Returns the length of the longest prompt."""
        table = examples.table
        for name, reward in self.rewards.items():
            if not isinstance(reward, LabelReward | MathReward):
                continue
            table.require(reward.column, f"the reward {name!r}")
            labels = [row.get(reward.column) for row in table]
            if several := [index for index, label in enumerate(labels) if isinstance(label, list | dict)]:
                raise InputError(f"{table.place(several[0])}: {reward.column!r} must be a single value")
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
            prompt = examples.prompt(index)
            for box_reward in self._box_rewards:
                box_reward.check(prompt)
            length = len(prompt.tokens)
            longest = max(longest, length)
            for name, limit in limits.items():
                if limit and length > limit:
                    raise InputError(f"{table.place(index)}: the prompt has {length} tokens; {name} allows {limit}")
        return longest

    def _answer(self, prompt: Prompt, episode: Episode) -> Answer:
        text = self._codec.decode(episode.chosen_tokens)
        if episode.stop is Stop.STRING:  # the last token may run on past the string
            stops = [stop for stop in self._stop_rules.strings if stop in text]
            text = text[: min((text.index(stop) + len(stop) for stop in stops), default=None)]
            for turn_end in self._codec.stop_strings:
                text = text.removesuffix(turn_end)
        return Answer(prompt, episode, text)

    def _saved(self, answers: Sequence[Answer], scores: Scores, totals: Tensor) -> list[SavedAnswer]:
        extra = {name: values for name, values in scores.context.columns.items() if len(values) == len(answers)}
        return [
            SavedAnswer(
                answer.text,
                len(answer.episode.chosen),
                answer.episode.stop.value,
                totals[index].item(),
                dict(zip(self.rewards, scores.values[index].tolist(), strict=True)),
                {name: values[index] for name, values in extra.items()},
                self._boxes(answer),
            )
            for index, answer in enumerate(answers)
        ]

    def _boxes(self, answer: Answer) -> list[list[float]]:
        if answer.prompt.boxes is None:
            return []
        reader = self._box_rewards[0] if self._box_rewards else BoxReward("answer")
        return fractions(reader.predicted(answer), answer.prompt.images[0])


def _saved_group(row: int, prompt: Prompt, answers: list[SavedAnswer], number: int) -> SavedGroup:
    images = [thumbnail(image) for image in prompt.images] if number < SHOWN_GROUPS else []
    return SavedGroup(
        row, prompt.content, answers, images, fractions(prompt.boxes, prompt.images[0]) if prompt.boxes else []
    )
