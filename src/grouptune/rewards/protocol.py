"""What the runner needs of a reward."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from grouptune.episodes import Answer


@dataclass(frozen=True)
class Context:
    """What a reward may read of the run, and where it may leave notes."""

    trainer_state: Any = None
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # one value for each answer


class Reward(Protocol):
    def __call__(self, answers: Sequence[Answer], context: Context) -> Any:
        """One number for each answer, or None where the reward does not apply."""
