"""The state of a script's callbacks in a checkpoint, for `restore_callback_states_from_checkpoint`."""

import json
from collections.abc import Sequence
from pathlib import Path

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

CALLBACKS_FILE = "callback_states.json"


def save_callback_states(folder: Path, callbacks: Sequence[TrainerCallback]) -> None:
    """Write the attributes of those callbacks that export any, such as early stopping's count."""
    if stateful := [callback for callback in callbacks if isinstance(callback, ExportableState)]:
        states = [[type(callback).__name__, callback.state()["attributes"]] for callback in stateful]
        (folder / CALLBACKS_FILE).write_text(json.dumps(states), encoding="utf-8")


def restore_callback_states(folder: Path, callbacks: Sequence[TrainerCallback]) -> None:
    """Give each saved state to the next callback of its class."""
    file, waiting = folder / CALLBACKS_FILE, list(callbacks)
    for kind, attributes in json.loads(file.read_text(encoding="utf-8")) if file.is_file() else ():
        if callback := next((callback for callback in waiting if type(callback).__name__ == kind), None):
            vars(callback).update(attributes)
            waiting.remove(callback)
