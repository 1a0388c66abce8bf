"""`trainer_state.json`, in the form that `transformers.TrainerState` loads."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from grouptune.errors import InputError, first_line
from grouptune.runlog.files import to_json, write_file

STATE_FILE = "trainer_state.json"

Metrics = dict[str, float]


@dataclass
class TrainerState:
    """transformers rejects a top-level key that it does not know, so these are all its own."""

    max_steps: int
    num_train_epochs: int
    train_batch_size: int
    save_steps: int
    eval_steps: int
    logging_steps: int = 1
    global_step: int = 0
    epoch: float = 0.0
    num_input_tokens_seen: int = 0
    log_history: list[Metrics] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls(**json.loads((folder / STATE_FILE).read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{folder / STATE_FILE} is damaged: {first_line(error)}") from None

    def write(self, folder: Path) -> None:
        write_file(folder / STATE_FILE, to_json(vars(self), indent=1) + "\n")

    def log(self, metrics: Metrics) -> Metrics:
        self.log_history.append({**metrics, "epoch": self.epoch, "step": self.global_step})
        return self.log_history[-1]
