"""The types that the stages of a step pass to each other."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

Row = Mapping[str, Any]
Chat = list[dict[str, Any]]


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def label_text(value: Any) -> str:
    """The form in which labels are compared. It is empty for a row without a label."""
    if is_missing(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(str(value).casefold().split())


class Stop(StrEnum):
    """Why an episode ended."""

    TOKEN = "stop_token"
    STRING = "stop_string"
    LENGTH = "length"
    DATA = "data"  # read from a data set, not sampled


@dataclass(frozen=True)
class Episode:
    """A token sequence to learn from: a sampled answer with its prompt, or a supervised example."""

    tokens: tuple[int, ...]
    chosen: tuple[int, ...]  # rising positions of the tokens that carry loss; never 0
    stop: Stop = Stop.DATA
    logprobs: tuple[float, ...] = ()  # the sampler's, one for each chosen token
    entropies: tuple[float, ...] = ()

    @property
    def context(self) -> tuple[int, ...]:
        """The tokens that the model must read to predict all chosen ones."""
        return self.tokens[: self.chosen[-1]]

    @property
    def chosen_tokens(self) -> list[int]:
        return [self.tokens[position] for position in self.chosen]


@dataclass(frozen=True)
class Prompt:
    """A row, made ready for sampling."""

    row: Row
    place: str  # where the row is, for messages: "train.jsonl, line 7"
    content: str | Chat
    tokens: tuple[int, ...]
    lead_in: str = ""  # the part of the answer that the prompt already wrote, such as "<think>"


@dataclass(frozen=True)
class Answer:
    """A sampled episode as the rewards see it."""

    prompt: Prompt
    episode: Episode
    text: str
