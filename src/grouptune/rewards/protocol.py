"""The interface of a reward, and the registration of built-in ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from grouptune.core.episodes import Answer, Row
from grouptune.rewards.settings import RewardSettings


@dataclass(frozen=True)
class Context:
    """The trainer state that a reward may read, and the metrics and extra columns that it may log to."""

    trainer_state: Any = None
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # one value for each answer


class Reward(Protocol):
    def __call__(self, answers: Sequence[Answer], context: Context) -> Any:
        """For each answer a number, None where the reward does not apply, or the exception that it failed with."""


class Rows(Protocol):
    """The training or held-out rows, which a reward may check before the run starts."""

    @property
    def name(self) -> str: ...

    def __iter__(self) -> Iterator[Row]: ...

    def place(self, index: int) -> str:
        """Where a row is, for messages."""

    def require(self, column: str, purpose: str) -> None:
        """Raise InputError if no row has this column."""


class SequenceScorer(Protocol):
    """A loaded reward model: its tokenizer, and a score for each sequence of token ids."""

    tokenizer: Any

    def score(self, sequences: Sequence[tuple[int, ...]]) -> list[float]: ...


@dataclass(frozen=True)
class Setup:
    """The arguments for constructing a built-in reward."""

    settings: RewardSettings
    name: str
    tables: Sequence[Rows]
    max_tokens: int
    load_model: Callable[[str], SequenceScorer] | None = None  # for the reward `model`: this package loads none itself


Maker = Callable[[Setup], Reward]
BUILT_IN: dict[str, tuple[Maker, tuple[str, ...]]] = {}


def built_in(name: str, *keys: str) -> Callable[[Maker], Maker]:
    """Decorator that registers a built-in reward's factory, from any module of this package.

    `keys` are the keys that the reward reads from its [[rewards]] table.
    """

    def offer(make: Maker) -> Maker:
        BUILT_IN[name] = make, keys
        return make

    return offer
