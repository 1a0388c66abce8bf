"""What the runner needs of a reward."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from grouptune.episodes import Answer, Row
from grouptune.recipe.settings import RewardSettings


@dataclass(frozen=True)
class Context:
    """What a reward may read of the run, and where it may leave notes."""

    trainer_state: Any = None
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # one value for each answer


class Reward(Protocol):
    def __call__(self, answers: Sequence[Answer], context: Context) -> Any:
        """One number for each answer, or None where the reward does not apply."""


@dataclass(frozen=True)
class Setup:
    """What a built-in reward is made from."""

    settings: RewardSettings
    name: str
    tables: Sequence[Iterable[Row]]
    max_tokens: int


Maker = Callable[[Setup], Reward]
BUILT_IN: dict[str, tuple[Maker, tuple[str, ...]]] = {}


def built_in(name: str, *keys: str) -> Callable[[Maker], Maker]:
    """Any module of this package may offer a reward, which reads these keys of its [[rewards]] table."""

    def offer(make: Maker) -> Maker:
        BUILT_IN[name] = make, keys
        return make

    return offer
