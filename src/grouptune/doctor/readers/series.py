"""One metric over the steps of a run."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Series:
    """A metric's values at strictly increasing steps. A metric that was not logged is an empty, falsy series."""

    name: str = ""
    steps: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    values: Values = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> Self:
        return type(self)(self.name, self.steps[rows], self.values[rows])

    def with_values(self, values: Values) -> Self:
        return type(self)(self.name, self.steps, values)

    def head(self, share: float, at_least: int = 1) -> Self:
        return self[: max(at_least, round(share * len(self)))]

    def tail(self, share: float, at_least: int = 1) -> Self:
        return self[-max(at_least, round(share * len(self))) :]

    def between(self, first: int, last: int) -> Self:
        return self[(self.steps >= first) & (self.steps <= last)]

    @property
    def span(self) -> tuple[int, int]:
        return int(self.steps[0]), int(self.steps[-1])

    @property
    def duration(self) -> int:
        """The number of steps that the rows cover. Each row summarises the steps since the row before it."""
        if len(self) < 2:
            return len(self)
        return int(self.steps[-1] - self.steps[0] + min(self.steps[1] - self.steps[0], self.steps[0]))

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def median(self) -> float:
        return float(np.median(self.values))
