"""Find and parse the trainer_state.json that grouptune, TRL and the transformers Trainer write."""

import json
import re
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError, first_line, json_fault
from grouptune.core.state import STATE_FILE
from grouptune.runs.record import is_run

MAX_BYTES = 512 * 2**20  # 100,000 rows of GRPO take 100 to 200 MB


def find(path: Path) -> Path:
    """Return the log file at `path`. For a folder without a log of its own, return that of its newest checkpoint."""
    if not path.is_dir():
        return path
    if (path / STATE_FILE).exists():
        return path / STATE_FILE
    # The transformers Trainer leaves its state in the checkpoints only.
    by_step = {
        int(match[1]): file
        for file in path.glob(f"checkpoint-*/{STATE_FILE}")
        if (match := re.fullmatch(r"checkpoint-(\d+)", file.parent.name))
    }
    if not by_step:
        raise InputError(f"{path} holds no {STATE_FILE}, and no checkpoint-N folder with one")
    return by_step[max(by_step)]


def run_folder(file: Path) -> Path | None:
    """Return the folder of the run that wrote a log file, or None if the file has been renamed."""
    if file.name != STATE_FILE:
        return None
    folder = file.absolute().parent
    is_model = folder.name == "final" or folder.name.startswith("checkpoint-")
    return folder.parent if is_model and not is_run(folder) else folder


def parse(file: Path) -> dict[str, Any]:
    """Return the fields of a log file, or raise InputError with the reason why it cannot be read."""
    if (size := file.stat().st_size) > MAX_BYTES:
        raise InputError(f"{file} is too large: {size / 2**20:,.0f} MiB, and the limit is {MAX_BYTES // 2**20} MiB")
    if not file.is_file():
        raise InputError(f"{file} is not a regular file")
    content = file.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the log itself. Fetch the log with `git lfs pull`.")
    try:
        return state if isinstance(state := json.loads(content), dict) else {}
    except RecursionError:
        raise InputError(f"{file} is nested too deeply to be a trainer state") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{file} {_describe_json_error(error)}") from None
    except ValueError as error:
        raise InputError(f"{file} is not JSON text: {first_line(error)}") from None


def _describe_json_error(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "is empty"
    # The parser points at the start of the last token, which the cut may have split.
    at_the_end = re.fullmatch(r"[\w.+-]*\s*", error.doc[error.pos :]) or error.msg.startswith("Unterminated string")
    if at_the_end and error.doc.lstrip().startswith(("{", "[")) and error.msg != "Extra data":
        return f"is cut short: it ends in the middle of the JSON, at line {error.lineno}"
    return f"is not valid JSON: {json_fault(error)} at line {error.lineno}, column {error.colno}"
