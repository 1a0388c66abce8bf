"""Finds the training rows whose answers keep getting equal rewards, and so teach nothing, and lists them in a file."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from grouptune.core.files import to_json, write_file
from grouptune.core.redaction import redacted
from grouptune.core.samples import GroupRewards
from grouptune.core.tasks import SOLE_TASK, task_file

TIED_ROWS_FILE = "tied_rows.json"
MAX_TRACKED_ROWS = 100_000  # the first that are drawn
MIN_DRAWS, MIN_ANSWERS = 2, 12  # fewer tie by chance too often
NEAR_THE_TOP = 0.05  # of the range of the run's rewards

Level = Literal["bottom", "middle", "top"]
LEVELS: tuple[Level, ...] = ("bottom", "middle", "top")


class Streak(NamedTuple):
    """Counts how often a row was drawn, and in how many of its latest draws all answers got the same reward."""

    draws: int = 0
    tied_draws: int = 0
    tied_answers: int = 0
    reward: float = 0.0


@dataclass(frozen=True)
class TiedRow:
    """A training row whose answers keep getting the same reward, and how high that reward is."""

    row: int  # as the saved samples number it
    place: str  # in the user's data: "train.jsonl, line 7"
    level: Level
    reward: float
    tied_draws: int
    draws: int


@dataclass(frozen=True)
class TiedRows:
    """The list of tied rows that a run writes into its folder for the doctor."""

    step: int
    redrawn: int  # the rows that were drawn often enough to tell
    lowest: float  # of all the run's rewards
    highest: float
    rows: Sequence[TiedRow]  # in the order of LEVELS, and then of the data

    def write(self, run: Path, task: str = SOLE_TASK) -> None:
        """Write the file, or remove an earlier one if no row ties any more."""
        file = run / task_file(task, TIED_ROWS_FILE)
        if self.rows:
            write_file(file, to_json(redacted(asdict(self)), indent=1) + "\n")
        else:
            file.unlink(missing_ok=True)

    @classmethod
    def read(cls, run: Path, task: str = SOLE_TASK) -> Self | None:
        """Read the list from a run's folder, or return None if the file is missing or damaged."""
        try:
            saved = json.loads((run / task_file(task, TIED_ROWS_FILE)).read_bytes())
            rows = [TiedRow(**{**row, "place": str(row["place"]), "draws": int(row["draws"])}) for row in saved["rows"]]
            found = cls(
                int(saved["step"]), int(saved["redrawn"]), float(saved["lowest"]), float(saved["highest"]), rows
            )
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return None
        return found if math.isfinite(found.highest - found.lowest) else None


@dataclass
class TieLedger:
    """Keeps count, during training, of how often each row's answers all got the same reward."""

    streaks: dict[int, Streak] = field(default_factory=dict)
    extremes: tuple[float, ...] = ()  # the lowest and the highest reward so far

    def add(self, groups: Iterable[GroupRewards]) -> None:
        """Count one draw for each row, given the rewards of its answers."""
        for row, rewards in groups:
            if len(scored := [reward for reward in rewards if not math.isnan(reward)]) < 2:
                continue
            self.extremes = min(*scored, *self.extremes), max(*scored, *self.extremes)
            if row not in self.streaks and len(self.streaks) >= MAX_TRACKED_ROWS:
                continue
            old = self.streaks.get(row, Streak())
            if min(scored) < max(scored):
                self.streaks[row] = Streak(old.draws + 1)
            elif scored[0] == old.reward:
                self.streaks[row] = Streak(
                    old.draws + 1, old.tied_draws + 1, old.tied_answers + len(scored), old.reward
                )
            else:
                self.streaks[row] = Streak(old.draws + 1, 1, len(scored), scored[0])

    def tied_rows(self, step: int, place_of: Callable[[int], str]) -> TiedRows:
        """Return the rows that tied at the top reward in every draw, or lower in at least the last half of them.

        The top needs every draw, because any row that is learned ends up tied there. Lower ties need only half, because
        a wrong gold answer is matched by chance now and then early in a run.
        """
        lowest, highest = self.extremes or (0.0, 0.0)
        rows = []
        for row, streak in sorted(self.streaks.items()) if highest > lowest else ():
            level = _level((streak.reward - lowest) / (highest - lowest))
            needed = max(MIN_DRAWS, streak.draws if level == "top" else streak.draws / 2)
            if streak.tied_draws >= needed and streak.tied_answers >= MIN_ANSWERS:
                rows.append(TiedRow(row, place_of(row), level, streak.reward, streak.tied_draws, streak.draws))
        redrawn = sum(streak.draws >= MIN_DRAWS for streak in self.streaks.values())
        return TiedRows(step, redrawn, lowest, highest, sorted(rows, key=lambda row: LEVELS.index(row.level)))

    def saved(self) -> dict[str, Any]:
        """Return the counts in the JSON form that a checkpoint holds."""
        return {"streaks": list(self.streaks.items()), "extremes": self.extremes}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        """Rebuild the counts from the JSON form that a checkpoint holds."""
        return cls({row: Streak(*streak) for row, streak in saved["streaks"]}, tuple(saved["extremes"]))


def _level(share_of_range: float) -> Level:
    return "top" if share_of_range >= 1 - NEAR_THE_TOP else "bottom" if share_of_range <= 0.5 else "middle"
