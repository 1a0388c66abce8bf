"""Read the logs of runs, in whichever form a trainer wrote them.

Each form has a module here, whose `parse` returns the fields that a trainer_state.json would have for each run, with
the Trainer's names for the metrics. To support another form, add such a module to `TEXT_READERS` and `FORMS`.
The message of a reader's InputError continues a sentence that begins with the file's name.
"""

import io
import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.doctor.log import RunLog
from grouptune.doctor.readers import console, llamafactory, swift, tensorboard, trainer_state, verl, wandb_csv
from grouptune.doctor.readers.printed import COLOUR
from grouptune.doctor.readers.rows import Runs
from grouptune.doctor.settings import KnownSettings
from grouptune.runs.record import SavedRun

STANDARD_INPUT = "-"
MAX_BYTES = 512 * 2**20  # 100,000 rows of GRPO take 100 to 200 MB
TEXT_READERS = (trainer_state, wandb_csv, llamafactory, swift, verl, console)  # the first that finds a run is taken
JSON_START = re.compile(r'[\s\[]*+(\{\s*+("|\}|$)|$)')  # unlike "[INFO]" or a printed dict
LOG_FILES = (swift.FILE, llamafactory.FILE, *console.FILES)
FORMS = (
    "The doctor reads a trainer_state.json, the console of TRL or the Trainer, W&B's output.log, verl's console, "
    "LlamaFactory's trainer_log.jsonl, ms-swift's logging.jsonl, a CSV export from W&B, and TensorBoard's event files."
)


def read_logs(path: str | Path) -> list[RunLog]:
    """Read the log of each run in a file, in a folder or, for "-", in standard input."""
    is_piped = path == STANDARD_INPUT
    name = "standard input" if is_piped else str(path)
    try:
        runs, folder = (_parse(sys.stdin.buffer.read(MAX_BYTES + 1)), None) if is_piped else _read(Path(path))
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{name} {error}") from None
    logs = [RunLog.from_state(state, f"{name}/{own}" if len(runs) > 1 else name) for own, state in runs.items()]
    return [_with_recipe(replace(log, folder=folder)) for log in logs]


def read_log(path: str | Path) -> RunLog:
    """Read the log of one run."""
    log, *others = read_logs(path)
    if others:
        raise InputError(f"{path} holds {len(others) + 1} runs, and not one")
    return log


def _read(path: Path) -> tuple[Runs, Path | None]:
    """Return the runs at a path, and the run folder if there is one."""
    if not path.is_dir():
        return _read_file(path), trainer_state.run_folder(path)
    if file := trainer_state.find(path):
        return _read(file)
    if file := next(filter(Path.is_file, (path / name for name in LOG_FILES)), None):
        return _read_file(file), None
    if runs := tensorboard.parse_folder(path):
        return runs, None
    for export in sorted(path.glob(wandb_csv.FILES)):  # each chart is exported on its own
        for name, state in _read_file(export).items():
            runs.setdefault(name, {"log_history": []})["log_history"] += state["log_history"]
    if not runs:
        raise InputError(f"holds no trainer_state.json, no checkpoint-N with one, and no other log. {FORMS}")
    return runs, None


def _read_file(file: Path) -> Runs:
    with file.open("rb") as stream:
        if tensorboard.is_event_file(stream.peek()):
            return tensorboard.parse(stream)
        _check_size(file.stat().st_size)
        return _parse(stream.read(MAX_BYTES + 1))  # a pipe has no size


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"is too large: the limit is {MAX_BYTES // 2**20} MiB")


def _parse(content: bytes) -> Runs:
    _check_size(len(content))
    if tensorboard.is_event_file(content):
        return tensorboard.parse(io.BytesIO(content))
    if content.startswith(b"version https://git-lfs"):
        raise InputError("is a Git LFS pointer, not the log itself. Fetch the log with `git lfs pull`.")
    text = COLOUR.sub("", content.decode(json.detect_encoding(content), errors="replace"))
    if not text or text.isspace():
        raise InputError("is empty")
    for reader in TEXT_READERS:
        if runs := reader.parse(text):
            return runs
    raise InputError(
        f"{trainer_state.describe_fault(text) if JSON_START.match(text) else 'holds no rows of metrics'}. {FORMS}"
    )


def _with_recipe(log: RunLog) -> RunLog:
    if log.folder and (saved := SavedRun.find(log.folder)):
        with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError):  # a damaged recipe is ignored
            return replace(log, dialect="recipe", settings=KnownSettings.of_recipe(saved.recipe, saved.data_digests))
    return log
