"""The base classes of rewards, the inputs that they get, and the registry of built-in ones."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from grouptune.core.episodes import Answer, Prompt, Row
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.settings import MAX_OUTAGE, OnFailure, RewardSettings


@dataclass(frozen=True)
class Context:
    """The trainer state that a reward may read, and the metrics and extra columns that it may log to."""

    trainer_state: Any = None
    metrics: dict[str, list[float]] = field(default_factory=dict)  # the log gets the mean of each
    columns: dict[str, list[Any]] = field(default_factory=dict)  # one value for each answer
    counts: dict[str, list[float]] = field(default_factory=dict)  # the log gets each sum, as rewards/NAME/KEY
    is_probe: bool = False  # the call only tests whether the reward still works, so it must use no cache


class Reward:
    """The base class of all rewards. A subclass scores answers, and its attributes say how it is to be called."""

    columns: Sequence[str] = ()  # those of a row that it reads
    weight = 1.0
    on_failure: OnFailure = "worst"
    max_outage = MAX_OUTAGE
    retries = 0
    per_answer = False  # each call gets one answer, and not the whole batch
    concurrency = 1  # calls at once
    is_async = False  # it mostly waits, so other rewards may run meanwhile

    def __call__(self, answers: Sequence[Answer], context: Context) -> Any:
        """Return for each answer a number, None where the reward does not apply, or the exception it failed with."""
        return [self.score(answer, context) for answer in answers]

    def score(self, answer: Answer, context: Context) -> float | None:
        """Return one answer's score, or None if the reward does not apply to its row."""
        raise NotImplementedError

    def check(self, prompt: Prompt) -> None:
        """Raise RowError if this reward could not score the answers to a prompt."""

    def call_key(self, answer: Answer) -> Hashable:
        """Return a key that is equal for answers that must get the same score, so that one call can serve them all."""
        return id(answer) if answer.conversation else (answer.prompt.place, answer.text, answer.episode.tokens)

    def earned_before_failure(self, answer: Answer) -> float:
        """Return what this reward had paid an episode by the time that its environment failed."""
        return 0.0


class Rows(Protocol):
    """The training or held-out rows, which a reward may check before the run starts."""

    @property
    def name(self) -> str: ...

    def __iter__(self) -> Iterator[Row]: ...

    def place(self, index: int) -> str:
        """Return a row's file and line, for messages."""

    def require(self, column: str, purpose: str) -> None:
        """Raise InputError if no row has this column."""


class SequenceScorer(Protocol):
    """A loaded reward model: its tokenizer, and a score for each sequence of token ids."""

    tokenizer: Any

    def score(self, sequences: Sequence[tuple[int, ...]]) -> list[float]: ...


@dataclass(frozen=True)
class RewardSetup:
    """Everything that a built-in reward is constructed from: its settings, its name in the log and the run's rows."""

    settings: RewardSettings
    name: str
    tables: Sequence[Rows]
    max_tokens: int
    load_model: Callable[[str], SequenceScorer] | None = None  # for the reward `model`: this package loads none itself


class BuiltIn(Reward):
    """The base class of the built-in rewards, which keeps a reward's name, its settings and its gold column."""

    def __init__(self, setup: RewardSetup) -> None:
        self.name, self.settings, self.column = setup.name, setup.settings, setup.settings.gold_column or ""
        self.columns = [self.column] if self.column else self.settings.field_columns

    def final_answer(self, answer: Answer) -> str:
        """Return the text to grade: the answer without its reasoning, or only its block with the recipe's tag."""
        return final_answer(answer, self.settings.tag)


RewardClass = TypeVar("RewardClass", bound=type[BuiltIn])
BUILT_IN: dict[str, tuple[type[BuiltIn], tuple[str, ...]]] = {}


def built_in(name: str, *keys: str) -> Callable[[RewardClass], RewardClass]:
    """Register a class as the built-in reward `name`, which reads `keys` from its [[rewards]] table."""

    def register(kind: RewardClass) -> RewardClass:
        BUILT_IN[name] = kind, keys
        return kind

    return register
