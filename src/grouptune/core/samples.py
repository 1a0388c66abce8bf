"""Sampled answers in the form in which a run saves and shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

SHOWN_GROUPS = 6  # how many groups of each samples file the report shows
MAX_CHARACTERS = 1200  # of a text in the report, and of a saved gold answer

GroupRewards = tuple[int, Sequence[float]]  # a row, and the total reward of each answer in one of its groups
RowScores = dict[str, tuple[float, float]]  # by metric, the sum of a row's terms and their number


@dataclass(frozen=True)
class SavedAnswer:
    """One sampled answer with its rewards, as it is saved and shown."""

    text: str
    length: int  # in tokens
    stop: str
    reward: float  # the weighted total; NaN if unscored
    rewards: dict[str, float]
    extra: dict[str, Any]  # what rewards passed to log_extra
    boxes: list[list[float]] = field(default_factory=list)  # in fractions of the image
    messages: list[dict[str, Any]] = field(default_factory=list)  # of a conversation: role, content and reward
    parts: dict[str, float] = field(default_factory=dict)  # the environment's reward, split by name

    @property
    def transcript(self) -> str:
        """The answer's text or, for a conversation, all its messages with their roles."""
        return prompt_text(self.messages) if self.messages else self.text


@dataclass(frozen=True)
class SavedGroup:
    """One prompt with all the answers that were sampled for it, as they are saved and shown."""

    row: int  # counts from 0 among the rows in use
    prompt: str | list[dict[str, Any]]
    answers: list[SavedAnswer]
    images: list[str] = field(default_factory=list)  # small JPEGs in base64, if the report shows this group
    boxes: list[list[float]] = field(default_factory=list)  # the gold ones
    gold: dict[str, str] = field(default_factory=dict)  # the row's gold answer, by column
    tools: list[Any] = field(default_factory=list)  # the tools' JSON schemas, saved in a file's first SHOWN_GROUPS
    task: str = ""  # its name, in a mixture


def content_text(content: Any, image: str = "[image] ") -> str:
    """Return a message's content as plain text, with the placeholder `image` for each picture."""
    return "".join(part.get("text", image) for part in content) if isinstance(content, list) else str(content)


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    """Return a prompt as plain text, with a line for each message of a chat."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {content_text(message.get('content'))}" for message in prompt)


def shortened(text: str) -> str:
    """Cut the middle out of a long text. The end stays, because it holds the question or the final answer."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
