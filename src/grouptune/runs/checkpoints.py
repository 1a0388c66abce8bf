"""Model folders: the final one, and checkpoints, which also hold all that a resumed run needs."""

import fnmatch
import hashlib
import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from grouptune.core.errors import InputError
from grouptune.core.files import PARTIAL, remove_folder, to_json
from grouptune.core.state import STATE_FILE, TrainerState
from grouptune.models.lora.base_models import BASE_FILE

log = logging.getLogger(__name__)

FINAL_FOLDER = "final"
ENGINE_FILE = "engine.json"
PROGRESS_FILE = "progress.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    token_budget: int
    start_digest: str  # of the weights that the run began with
    stopped_by: str | None  # the finding that ended the run here


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def write_manifest(folder: Path, token_budget: int, start_digest: str, stopped_by: str | None = None) -> None:
    """Write ENGINE_FILE: the engine's own state, and each file's size and checksum for detecting damage later."""
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    sizes.pop(BASE_FILE, None)  # which the user may delete
    engine = {"token_budget": token_budget, "start_digest": start_digest, "stopped_by": stopped_by, "files": sizes}
    checksums = {name: _checksum(folder / name) for name in sizes}
    (folder / ENGINE_FILE).write_text(to_json(engine | {"checksums": checksums}, indent=1))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _find_damage(folder: Path, engine: dict[str, Any], watched: str) -> str | None:
    for name in fnmatch.filter(engine["files"], watched):
        if (folder / name).stat().st_size != engine["files"][name]:
            return f"{name} has the wrong size"
        if name in engine.get("checksums", ()) and _checksum(folder / name) != engine["checksums"][name]:
            return f"{name} has changed"
    return None


def open_checkpoint(folder: Path, watched: str = "*") -> Checkpoint | None:
    """The checkpoint in `folder`, or None, with a warning, if a file that matches the glob `watched` is damaged."""
    try:
        engine = json.loads((folder / ENGINE_FILE).read_text())
        if not (problem := _find_damage(folder, engine, watched)):
            step = TrainerState.read(folder).global_step
            return Checkpoint(folder, step, engine["token_budget"], engine["start_digest"], engine["stopped_by"])
    except FileNotFoundError as error:
        problem = f"{Path(error.filename).name} is missing"
    except InputError:
        problem = f"{STATE_FILE} cannot be read"
    except (ValueError, KeyError, TypeError):
        problem = f"{ENGINE_FILE} cannot be read"
    log.warning(f"{folder} is damaged ({problem}), so it is passed over.")
    return None


def final_model(folder: Path) -> Checkpoint | None:
    """The final model in `folder`, or None. Only the weights are verified, since users may edit the config files."""
    return open_checkpoint(folder, "*.safetensors") if folder.is_dir() else None


def latest_checkpoint(run: Path) -> Checkpoint | None:
    return next(
        filter(None, (open_checkpoint(checkpoint_path(run, step)) for step in reversed(_checkpoint_steps(run)))), None
    )


def keep_added_files(old: Path, new: Path) -> None:
    """Copy the files that the user added to the model folder `old`, such as a model card, into its replacement."""
    for path in old.glob("*"):
        if not (new / path.name).exists() and not path.match("model*.safetensors*"):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, new / path.name)


def prune(run: Path, newest: int, keep: int, spared: int | None) -> None:
    for step in [step for step in _checkpoint_steps(run) if step <= newest][:-keep]:
        if step != spared:
            remove_folder(checkpoint_path(run, step))
    for leftover in run.glob(f"checkpoint-*{PARTIAL}"):  # of a run that was killed
        shutil.rmtree(leftover)


def _checkpoint_steps(run: Path) -> list[int]:
    numbers = (path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*"))
    return sorted(int(number) for number in numbers if number.isdigit())
