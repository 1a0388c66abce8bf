"""Sampled groups with their rewards, and the joining of rollouts that were sampled separately."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import torch
from torch import Tensor

from grouptune.core.episodes import Answer, Episode
from grouptune.core.samples import SHOWN_GROUPS, SavedGroup
from grouptune.core.state import Metrics
from grouptune.core.tasks import mixed_metrics
from grouptune.rewards.protocol import Context
from grouptune.rewards.scores import Scores


@dataclass(frozen=True)
class Group:
    """The episodes that were sampled for one row, with their rewards."""

    episodes: Sequence[Episode]
    rewards: Tensor  # [answers, functions]; all NaN for an answer whose failure stays unscored
    saved: SavedGroup
    worker: int  # that sampled it
    totals: Tensor  # [answers]: the weighted sums of the rewards

    @property
    def task(self) -> str:
        return self.saved.task


@dataclass(frozen=True)
class Rollout:
    """The result of answering some rows: equally many answers to each row, in order, and their scores."""

    answers: Sequence[Answer]
    scores: Scores
    previews: Sequence[SavedGroup]  # one for each row, without scores, since joining can change a failure's
    sampled_by: Sequence[int]  # the worker of each row
    optional_reward: str | None = None  # the name of an agent's own, if other rewards can score its text

    @cached_property
    def unused_reward(self) -> str | None:
        """The name of the optional reward if no episode has earned any, so that logs and samples leave it out."""
        has_parts = any(answer.conversation and answer.conversation.parts for answer in self.answers)
        return None if has_parts else self.optional_reward

    @property
    def totals(self) -> Tensor:
        """Return each answer's weighted sum of rewards, with the shape [groups, answers]."""
        return self.scores.totals.view(len(self.previews), -1)

    @cached_property
    def groups(self) -> list[Group]:
        """Return the answers divided into one group for each row."""
        size, totals, groups = len(self.answers) // len(self.previews), self.totals, []
        scores = zip(self.scores.totals.tolist(), self.scores.values.tolist(), strict=True)
        for place, (preview, rewards) in enumerate(zip(self.previews, self.scores.usable.split(size), strict=True)):
            saved = [
                replace(answer, reward=total, rewards=self._by_name(answer.rewards, values))
                for answer, (total, values) in zip(preview.answers, scores, strict=False)
            ]
            episodes = [answer.episode for answer in self.answers[place * size : (place + 1) * size]]
            groups.append(
                Group(episodes, rewards, replace(preview, answers=saved), self.sampled_by[place], totals[place])
            )
        return groups

    def _by_name(self, names: Iterable[str], values: Sequence[float]) -> dict[str, float]:
        return {name: value for name, value in zip(names, values, strict=True) if name != self.unused_reward}

    def without_pictures(self) -> "Rollout":
        """Return a copy without pixels, messages or users' objects, which can be sent to other workers."""
        scores = replace(self.scores, context=Context(None, self.scores.context.metrics))
        return replace(self, answers=[_without_pictures(answer) for answer in self.answers], scores=scores)


@dataclass(frozen=True)
class Drawn:
    """The result of answering a step's rows: a rollout for each task that has any of them."""

    by_task: Mapping[str, Rollout]
    tasks: Sequence[str]  # of each row, in the order of drawing

    @cached_property
    def groups(self) -> list[Group]:
        """Return the groups of all tasks, in the order of their rows."""
        own = {name: iter(rollout.groups) for name, rollout in self.by_task.items()}
        return [next(own[name]) for name in self.tasks]

    def metrics(self, of_task: Callable[[str, Rollout], Metrics]) -> Metrics:
        """Return what `of_task` makes of each task's rollout, under the log's names, and the means over all rows."""
        return mixed_metrics({name: of_task(name, own) for name, own in self.by_task.items()}, Counter(self.tasks))


def joined(parts: Sequence[Rollout], places: Sequence[int] = ()) -> Rollout:
    """Concatenate rollouts. `places` gives each group's position in the result, if not the order given."""
    rows = [row for part in parts for row in zip(part.previews, part.sampled_by, strict=True)]
    answers = [answer for part in parts for answer in part.answers]
    order = torch.tensor(places or range(len(rows))).argsort()
    by_answer = torch.arange(len(answers)).view(len(rows), -1)[order].flatten()
    previews, workers = zip(*(rows[index] for index in order), strict=True)
    shown = [*previews[:SHOWN_GROUPS], *(replace(preview, images=[]) for preview in previews[SHOWN_GROUPS:])]
    scores = Scores.joined([part.scores for part in parts], by_answer)
    return Rollout([answers[index] for index in by_answer.tolist()], scores, shown, workers, parts[0].optional_reward)


def _without_pictures(answer: Answer) -> Answer:
    row = {name: value for name, value in answer.prompt.row.items() if isinstance(value, str | int | float)}
    images = tuple(replace(image, load=_refuse_to_load_image) for image in answer.episode.images)
    if conversation := answer.conversation:
        conversation = replace(conversation, messages=[], environment=None, error=conversation.error and Exception())
    prompt = replace(answer.prompt, row=row, content="", images=())
    return Answer(prompt, replace(answer.episode, images=images), answer.text, conversation)


def _refuse_to_load_image() -> NoReturn:
    raise AssertionError("only the worker that sampled a group has its pictures")
