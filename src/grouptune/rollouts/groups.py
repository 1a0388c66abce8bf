"""Sampled groups with their rewards, and the merging of rollouts that were sampled separately."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from grouptune.core.episodes import Answer, Episode
from grouptune.core.samples import SHOWN_GROUPS, SavedGroup
from grouptune.rewards.protocol import Context
from grouptune.rewards.runner import Scores


@dataclass(frozen=True)
class Group:
    episodes: Sequence[Episode]
    rewards: Tensor  # [answers, functions]; all NaN for an answer on which one of them raised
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
    context = Context()
    for name, values in (item for part in parts for item in part.scores.context.metrics.items()):
        context.metrics.setdefault(name, []).extend(values)
    rewards, failed = zip(*((part.scores.values, part.scores.failed) for part in parts), strict=True)
    return Rollout(
        groups,
        [answers[index] for index in by_answer.tolist()],
        Scores(torch.cat(rewards)[by_answer], torch.cat(failed)[by_answer], context),
        torch.cat([part.totals for part in parts])[order],
    )


def _for_other_ranks(answer: Answer) -> Answer:
    row = {name: value for name, value in answer.prompt.row.items() if isinstance(value, str | int | float)}
    images = tuple(replace(image, load=_refuse_to_load_image) for image in answer.episode.images)
    if conversation := answer.conversation:
        conversation = replace(conversation, messages=[], environment=None, error=conversation.error and Exception())
    prompt = replace(answer.prompt, row=row, content="", images=())
    return Answer(prompt, replace(answer.episode, images=images), answer.text, conversation)


def _refuse_to_load_image() -> NoReturn:
    raise AssertionError("only the worker that sampled a group has its pictures")
