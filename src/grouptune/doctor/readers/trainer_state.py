"""Find and parse the trainer_state.json that grouptune, TRL and the transformers Trainer write."""

import json
import re
from pathlib import Path

from grouptune.core.errors import InputError, json_fault
from grouptune.core.state import STATE_FILE
from grouptune.doctor.readers.rows import Runs
from grouptune.runs.record import is_run

HISTORY = '"log_history"'
HEAD = 4096  # characters, which hold the few fields that stand before the history


def find(folder: Path) -> Path | None:
    """Return the log file in a folder, or else that of its newest checkpoint, or None if there is neither."""
    if (folder / STATE_FILE).exists():
        return folder / STATE_FILE
    # The transformers Trainer leaves its state in the checkpoints only.
    by_step = {
        int(match[1]): file
        for file in folder.glob(f"checkpoint-*/{STATE_FILE}")
        if (match := re.fullmatch(r"checkpoint-(\d+)", file.parent.name))
    }
    return by_step[max(by_step)] if by_step else None


def run_folder(file: Path) -> Path | None:
    """Return the folder of the run that wrote a log file, or None if the file has been renamed."""
    if file.name != STATE_FILE:
        return None
    folder = file.absolute().parent
    is_model = folder.name == "final" or folder.name.startswith("checkpoint-")
    return folder.parent if is_model and not is_run(folder) else folder


def parse(text: str) -> Runs:
    """Return the run in a trainer state. A damaged state is refused, so that no other reader takes a part of it."""
    try:
        state = json.loads(text)
    except (ValueError, RecursionError) as error:
        # The last of ms-swift's lines has a history too, but after a whole first value, or in the middle of a line.
        is_state = getattr(error, "msg", "") != "Extra data" and re.search(rf"\n[ {{]*{HISTORY}", text[:HEAD])
        if is_state or HISTORY in text[: getattr(error, "pos", HEAD)]:
            raise InputError(describe_fault(text)) from None
        return {}
    return {"": state} if isinstance(state, dict) and "log_history" in state else {}


def describe_fault(text: str) -> str:
    """Say why a text that looks like JSON is no trainer state."""
    try:
        json.loads(text)
    except RecursionError:
        return "is nested too deeply to be a trainer state"
    except json.JSONDecodeError as error:
        # The parser points at the start of the last token, which the cut may have split.
        at_the_end = re.fullmatch(r"[\w.+-]*\s*", text[error.pos :]) or error.msg.startswith("Unterminated string")
        if at_the_end and text.lstrip().startswith(("{", "[")) and error.msg != "Extra data":
            return f"is cut short: it ends in the middle of the JSON, at line {error.lineno}"
        return f"is not valid JSON: {json_fault(error)} at line {error.lineno}, column {error.colno}"
    except ValueError:
        return "holds a number with thousands of digits"
    return "is JSON, but not a trainer state: it has no log_history"
