"""The types that the stages of a step pass to each other."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import accumulate, pairwise
from typing import Any, Self

import PIL.Image

from grouptune.core.boxes import Box, Size

Row = Mapping[str, Any]
Chat = list[dict[str, Any]]
NO_ROW = -1


def is_missing(value: Any) -> bool:
    """Return whether a cell is empty, which is None or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def label_text(value: Any) -> str:
    """Normalise a label for comparison: lower case, single spaces, and "" if it is missing."""
    if is_missing(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(str(value).casefold().split())


def map_images(chat: Chat, part_for: Callable[[Any], dict[str, Any]]) -> Chat:
    """Return a copy of the chat in which each image part is replaced by the part that `part_for` makes of its image."""

    def mapped(content: Any) -> Any:
        return [part_for(p["image"]) if "image" in p else p for p in content] if isinstance(content, list) else content

    return [{**message, "content": mapped(message["content"])} for message in chat]


class Stop(StrEnum):
    """Why an episode ended."""

    TOKEN = "stop_token"
    STRING = "stop_string"
    LENGTH = "length"
    DATA = "data"  # read from a data set, not sampled
    DONE = "done"  # the environment said so
    TURNS = "max_turns"
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True)
class Image:
    """Describes a picture in a prompt and how to load it. It holds no pixels, so that many images fit in memory."""

    digest: str  # a hash of the pixels, once they are turned upright
    size: Size
    frame: Size  # the width and height of the coordinate system in which the model writes boxes
    text: str  # the placeholder tokens that stand for it in a prompt, with the marks around them
    length: int  # the number of placeholders
    patches: tuple[int, ...] | None  # its grid of patches (time, height, width), for models with multi-axis positions
    row: int = field(compare=False)  # NO_ROW if an environment, a tool or an agent showed it
    load: Callable[[], PIL.Image.Image] = field(compare=False)
    can_recur: bool = field(default=True, compare=False)  # False if no later step will show the same pixels

    @property
    def token(self) -> int:
        """The negative token id that stands for this picture in a prefix tree. Different pictures get different ids."""
        return -1 - int(self.digest[:15], 16)


@dataclass(frozen=True)
class Episode:
    """A token sequence to learn from: a sampled answer with its prompt, or a supervised example.

    An agent that rewrites its history makes several sequences, or branches. They lie end to end in one episode, so a
    loss treats their tokens as one answer, while the model reads each of `branches` by itself.
    """

    tokens: tuple[int, ...]
    loss_positions: tuple[int, ...]  # rising positions of the tokens that carry loss; never 0
    stop: Stop = Stop.DATA
    logprobs: tuple[float, ...] = ()  # the sampler's, one for each loss token
    entropies: tuple[float, ...] = ()
    images: tuple[Image, ...] = ()
    cut_turns: int = 0  # how many turns of a conversation were cut off at the length limit
    weights_versions: tuple[int, ...] = ()  # for each loss token, the optimizer steps taken before it was sampled
    branch_starts: tuple[int, ...] = ()  # the position at which each branch after the first begins

    @classmethod
    def joined(cls, turns: Iterable["Episode"], stop: Stop) -> Self:
        """Join sampled turns into one episode, in which each turn's loss tokens appear once.

        A turn whose prompt begins with all the tokens of a branch continues it. Any other begins a new branch.
        """
        branches: list[list[Episode]] = []
        for turn in turns:
            if continued := [branch for branch in branches if turn.continues(branch[-1])]:
                max(continued, key=lambda branch: len(branch[-1].tokens)).append(turn)
            else:
                branches.append([turn])
        starts = [*accumulate((len(branch[-1].tokens) for branch in branches), initial=0)][:-1]
        placed = [(start, turn) for start, branch in zip(starts, branches, strict=True) for turn in branch]
        return cls(
            tuple(token for branch in branches for token in branch[-1].tokens),
            tuple(start + position for start, turn in placed for position in turn.loss_positions),
            stop,
            tuple(logprob for _, turn in placed for logprob in turn.logprobs),
            tuple(entropy for _, turn in placed for entropy in turn.entropies),
            tuple(image for branch in branches for image in branch[-1].images),
            sum(turn.stop is Stop.LENGTH for _, turn in placed),
            tuple(version for _, turn in placed for version in turn.weights_versions),
            tuple(starts[1:]),
        )

    def continues(self, earlier: "Episode") -> bool:
        """Return whether this turn's prompt begins with all the tokens of an earlier turn."""
        length = len(earlier.tokens)
        return length <= self.loss_positions[0] and self.tokens[:length] == earlier.tokens

    @property
    def branches(self) -> list[Self]:
        """The sequences that the model reads, each as an episode with one branch."""
        if not self.branch_starts:
            return [self]
        branches, images = [], iter(self.images)
        for start, end in pairwise((0, *self.branch_starts, len(self.tokens))):
            own = slice(bisect_left(self.loss_positions, start), bisect_left(self.loss_positions, end))
            shown, placeholders = list[Image](), sum(token < 0 for token in self.tokens[start:end])
            while placeholders > sum(image.length for image in shown):
                shown.append(next(images))
            branch = replace(
                self,
                tokens=self.tokens[start:end],
                loss_positions=tuple(position - start for position in self.loss_positions[own]),
                logprobs=self.logprobs[own],
                entropies=self.entropies[own],
                images=tuple(shown),
                weights_versions=self.weights_versions[own],
                branch_starts=(),
            )
            branches.append(branch)
        return branches

    @property
    def weights_version(self) -> int | None:
        """The version of the oldest weights that sampled any of the tokens, or None if that is not known."""
        return min(self.weights_versions, default=None)

    @property
    def is_truncated(self) -> bool:
        """Whether the answer, or any turn of the conversation, was cut off at a length limit."""
        return self.stop is Stop.LENGTH or self.cut_turns > 0

    @property
    def context(self) -> tuple[int, ...]:
        """The input for the forward pass of one branch: all tokens before the last one that carries loss."""
        return self.tokens[: self.loss_positions[-1]]

    @property
    def loss_tokens(self) -> list[int]:
        """The ids of the tokens that carry loss."""
        return [self.tokens[position] for position in self.loss_positions]


@dataclass(frozen=True)
class ReasoningMarks:
    """The texts with which a chat template marks the start and end of reasoning, and the start of the answer."""

    start: str
    end: str
    bridge: str = ""  # the text between reasoning and answer, if the template makes them two messages
    answer_start: str = ""  # the text that opens every answer, with or without reasoning

    def is_opened_by(self, prompt: str) -> bool:
        """Return whether a prompt ends with the mark that starts reasoning."""
        return prompt.rstrip().endswith(self.start.strip())

    def is_closed_by(self, prompt: str) -> bool:
        """Return whether a prompt ends with the mark that ends reasoning."""
        return prompt.rstrip().endswith(self.end.strip())

    def as_think_tags(self, text: str) -> str:
        """Return a model's text with <think> and </think> in place of its own reasoning marks."""
        text = self._with_usual_channels(text)
        for mark, tag in (
            (self.start, "<think>"),
            (self.end + self.bridge, "</think>"),
            (self.end, "</think>"),
            (self.answer_start, ""),
        ):
            text = text.replace(mark.strip(), tag) if mark.strip() else text
        return text

    def _with_usual_channels(self, text: str) -> str:
        """Rewrite the channel headers in a text so that every channel but the answer's counts as reasoning."""
        header = re.fullmatch(r"(<[^<>]+>)(\w+)(<[^<>]+>)", self.answer_start.strip())
        if not header or not self.start.strip().startswith(header[1]):
            return text
        opening, channel, closing = header.groups()
        text = re.sub(
            rf"(?: to=[\w.]+)?{re.escape(opening)}(\w+).{{0,200}}?{re.escape(closing)}",
            lambda found: (self.answer_start if found[1] == channel else self.start).strip(),
            text,
        )
        return text.replace((self.end + self.bridge + self.start).strip(), "\n")


THINK_TAGS = ReasoningMarks("<think>", "</think>")


@dataclass(frozen=True)
class Prompt:
    """A row that has been rendered and tokenized, ready for the model to answer."""

    row: Row
    place: str  # where the row is, for messages: "train.jsonl, line 7"
    content: str | Chat
    tokens: tuple[int, ...]
    lead_in: str = ""  # the part of the answer that the prompt already wrote, such as "<think>"
    images: tuple[Image, ...] = ()
    boxes: tuple[Box, ...] | None = None  # the gold boxes, in pixels of the prompt's only image
    reasoning_marks: ReasoningMarks | None = None  # the chat template's, if it has any
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # the row's own arguments for the chat template
    tools: tuple[Any, ...] = ()  # the JSON schemas that the model is shown


@dataclass(frozen=True)
class ToolUse:
    """The name of a tool that was called, and the error that the call raised, if any."""

    tool: str  # empty if the call named none of the tools, or was malformed
    error: str  # the error's type and first line, or empty if the call succeeded


@dataclass(frozen=True)
class Conversation:
    """The messages, rewards and tool calls that followed the prompt in an episode of several turns."""

    messages: Chat
    turns: int
    rewards: Mapping[int, float]  # the environment's rewards, by the index of the message that earned each
    parts: Mapping[str, float]  # the same rewards, summed by their names
    tools: tuple[str, ...]  # the names of the tools that the model could call
    tool_uses: tuple[ToolUse, ...]
    error: BaseException | None  # what the environment or the agent raised, if that ended the episode
    environment: Any
    # Where an agent began a branch: the index of its first message, and how many earlier messages it kept.
    jumps: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """A sampled episode with its prompt and its decoded text, as reward functions receive it."""

    prompt: Prompt
    episode: Episode
    text: str  # of the last turn
    conversation: Conversation | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the environment or the agent raised an error during this episode."""
        return self.conversation is not None and self.conversation.error is not None

    @property
    def fault(self) -> BaseException | None:
        """That error, unless an agent raised it because the policy had used up the turns or the context."""
        return (
            self.conversation.error if self.conversation and self.episode.stop in (Stop.ERROR, Stop.TIMEOUT) else None
        )
