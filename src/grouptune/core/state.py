"""A run's progress and log, saved as a trainer_state.json that transformers can load."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from grouptune.core.errors import InputError, first_line
from grouptune.core.files import to_json, write_file

STATE_FILE = "trainer_state.json"

PLAN = ("max_steps", "num_train_epochs", "train_batch_size", "save_steps", "eval_steps", "logging_steps")
LATEST_VALUE = ("learning_rate", "grad_norm", "num_tokens")  # not averaged, as in transformers

Metrics = dict[str, float]


def merge_rows(rows: Sequence[Metrics]) -> Metrics:
    """Merge several steps' metrics into one log row: the mean of most, and the latest of those in LATEST_VALUE."""
    if len(rows) == 1:
        return rows[0]
    merged = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row and not math.isnan(row[name])] or [math.nan]
        merged[name] = rows[-1][name] if name in LATEST_VALUE else sum(values) / len(values)
    return merged


@dataclass
class TrainerState:
    """A run's progress and log. It has only fields of transformers' class, which rejects unknown top-level keys."""

    max_steps: int = 0
    num_train_epochs: int = 0
    train_batch_size: int = 0
    save_steps: int = 0
    eval_steps: int = 0
    logging_steps: int = 1
    global_step: int = 0
    epoch: float = 0.0
    num_input_tokens_seen: int = 0
    total_flos: float = 0.0
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    log_history: list[Metrics] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the state that is saved in `folder`, or raise InputError if it is missing or damaged."""
        try:
            return cls(**json.loads((folder / STATE_FILE).read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{folder / STATE_FILE} is damaged: {first_line(error)}") from None

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Read the state that is saved in `folder`, or return None if it is missing or damaged."""
        try:
            return cls.read(folder)
        except InputError:
            return None

    @property
    def has_ended(self) -> bool:
        """Whether training has finished, which the log shows by a summary row at the present step."""
        return any("train_runtime" in row and row.get("step") == self.global_step for row in self.log_history)

    def continuing(self, saved: Self) -> Self:
        """Return the progress and log of `saved`, with this state's run length, batch size and intervals."""
        return replace(saved, **{name: getattr(self, name) for name in PLAN})

    def write(self, folder: Path) -> None:
        """Save the state in `folder`, atomically."""
        write_file(folder / STATE_FILE, to_json(vars(self), indent=1) + "\n")

    def log(self, metrics: Metrics) -> Metrics:
        """Append metrics to the log, with the present step and epoch, and return the new row."""
        self.log_history.append({**metrics, "epoch": self.epoch, "step": self.global_step})
        return self.log_history[-1]
