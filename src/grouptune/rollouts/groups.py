"""Sampled groups with their rewards, and the merging of rollouts that were sampled separately."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from grouptune.core.episodes import Answer, Episode
from grouptune.core.samples import SHOWN_GROUPS, SavedGroup
from grouptune.rewards.protocol import Context
from grouptune.rewards.scores import Scores


@dataclass(frozen=True)
class Group:
    episodes: Sequence[Episode]
    rewards: Tensor  # [answers, functions]; all NaN for an answer whose failure stays unscored
    saved: SavedGroup
    worker: int  # that sampled it


@dataclass(frozen=True)
class Rollout:
    groups: Sequence[Group]
    answers: Sequence[Answer]
    scores: Scores
    totals: Tensor  # [groups, answers]

    def for_other_ranks(self) -> "Rollout":
        """A copy to send to other ranks: what metrics and advantages need, without pixels or the user's objects."""
        answers, size = [_for_other_ranks(answer) for answer in self.answers], self.totals.shape[1]
        groups = [
            replace(group, episodes=[answer.episode for answer in answers[place * size : (place + 1) * size]])
            for place, group in enumerate(self.groups)
        ]
        return Rollout(
            groups, answers, replace(self.scores, context=Context(None, self.scores.context.metrics)), self.totals
        )


def joined(parts: Sequence[Rollout], places: Sequence[int] = ()) -> Rollout:
    """Concatenate rollouts. `places` gives each group's position in the result, if not the order given."""
    groups, answers = [g for part in parts for g in part.groups], [a for part in parts for a in part.answers]
    order = torch.tensor(places or range(len(groups))).argsort()
    by_answer = torch.arange(len(answers)).view(len(groups), -1)[order].flatten()
    groups = [groups[index] for index in order]
    groups[SHOWN_GROUPS:] = [replace(group, saved=replace(group.saved, images=[])) for group in groups[SHOWN_GROUPS:]]
    scores = Scores.joined([part.scores for part in parts], by_answer)  # which may change what a failure scores
    totals = scores.totals.view(len(groups), -1)
    by_group = zip(
        groups, *(each.split(totals.shape[1]) for each in (scores.usable, scores.values)), totals, strict=True
    )
    return Rollout([_rescored(*each) for each in by_group], [answers[i] for i in by_answer.tolist()], scores, totals)


def _rescored(group: Group, usable: Tensor, values: Tensor, totals: Tensor) -> Group:
    answers = [
        replace(answer, reward=total, rewards=dict(zip(answer.rewards, own, strict=True)))
        for answer, own, total in zip(group.saved.answers, values.tolist(), totals.tolist(), strict=True)
    ]
    return replace(group, rewards=usable, saved=replace(group.saved, answers=answers))


def _for_other_ranks(answer: Answer) -> Answer:
    row = {name: value for name, value in answer.prompt.row.items() if isinstance(value, str | int | float)}
    images = tuple(replace(image, load=_refuse_to_load_image) for image in answer.episode.images)
    if conversation := answer.conversation:
        conversation = replace(conversation, messages=[], environment=None, error=conversation.error and Exception())
    prompt = replace(answer.prompt, row=row, content="", images=())
    return Answer(prompt, replace(answer.episode, images=images), answer.text, conversation)


def _refuse_to_load_image() -> NoReturn:
    raise AssertionError("only the worker that sampled a group has its pictures")
