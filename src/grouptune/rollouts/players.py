"""The interface of whatever turns a task's rows into episodes, and its simplest kind: one answer to one prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from grouptune.core.episodes import Answer, Episode, Prompt
from grouptune.data.layouts.examples import Examples
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.even_draws import WHOLE, Seat, Window
from grouptune.rollouts.schedule import Script


@dataclass(frozen=True)
class EpisodeSpec:
    """Identifies one episode to play by its row, its environment's seed and the key of its random draws."""

    examples: Examples
    row: int
    seed: int  # the same for a whole group
    key: int  # of this episode's random draws
    seat: Seat | None = None  # with even draws

    def window(self, *turn: int) -> Window:
        """Return the window within which to draw a turn. No two turns of an episode may pass the same numbers."""
        return self.seat.window(*turn) if self.seat else WHOLE


class Play(Protocol):
    """One episode while it is being played."""

    def script(self) -> Script:
        """Play the episode as a generator, which yields whatever it must wait for to the `Schedule` that runs it."""

    def answer(self) -> Answer:
        """Return the episode, once its script has ended."""


class Player(ABC):
    """Makes the episodes of one task. Their scripts run in one `Schedule` with those of the other tasks."""

    has_turns = True  # its answers are conversations

    @property
    def writes_prompts(self) -> bool:
        """Whether it makes the prompts itself, so that the rows need not give any."""
        return False

    def check_rows(self, examples: Examples) -> None:
        """Raise InputError if a row is malformed. This is called only if the player writes the prompts."""
        for row in examples.table.indices():
            examples.check(row)

    def begin_batch(self) -> None:  # noqa: B027
        """Prepare for the next call of the sampler. Groups of earlier calls may still be open."""

    @abstractmethod
    def plays(self, group: Sequence[EpisodeSpec]) -> Sequence[Play]:
        """Return the episodes of one group, not yet begun."""

    def accept(self, groups: Sequence[Sequence[Answer]]) -> list[Answer] | None:
        """Return the finished groups' answers for scoring, or None if they must be played again after an outage."""
        return [answer for group in groups for answer in group]


def with_shared_prompts(group: Sequence[Answer]) -> list[Answer]:
    """Give answers with equal prompts one and the same `Prompt` object, by which rewards recognise a group."""
    prompts = {answer.prompt.tokens: answer.prompt for answer in group}
    return [replace(answer, prompt=prompts[answer.prompt.tokens]) for answer in group]


@dataclass
class SingleTurns(Player):
    """Answers each row's prompt in one turn."""

    checked: Callable[[Prompt], Prompt]  # refuses a bad prompt, since a generated row is new
    text_of: Callable[[Episode], str]
    max_tokens: int
    context_length: int
    stop: tuple[str, ...]  # strings that the sampler's own rules may lack

    has_turns = False

    def plays(self, group: Sequence[EpisodeSpec]) -> Sequence[Play]:
        prompt = self.prompt(group)
        return [_SingleTurn(prompt, self.request(prompt, spec.key, spec.window()), self.text_of) for spec in group]

    def prompt(self, group: Sequence[EpisodeSpec]) -> Prompt:
        """Return the prompt that all answers of a group share."""
        return self.checked(group[0].examples.prompt(group[0].row))

    def request(self, prompt: Prompt, key: int, window: Window = WHOLE) -> Request:
        """Ask the sampler for one answer to a prompt, with the random draws of `key`."""
        room = min(self.max_tokens, self.context_length - len(prompt.tokens))
        return Request(prompt.tokens, room, key, prompt.images, window=window, stop=self.stop)


class _SingleTurn:
    def __init__(self, prompt: Prompt, request: Request, text_of: Callable[[Episode], str]) -> None:
        self._prompt, self._request, self._text_of = prompt, request, text_of

    def script(self) -> Script:
        self._episode: Episode = yield self._request

    def answer(self) -> Answer:
        return Answer(self._prompt, self._episode, self._text_of(self._episode))
