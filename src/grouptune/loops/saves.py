"""The folders that `Engine.save` writes: each appears whole, and replaces only an earlier save."""

import json
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel

from grouptune.core.errors import InputError
from grouptune.core.files import writing_folder
from grouptune.engine.engine import TokenEngine

SAVE_FILE = "engine_save.json"
SAVE_FORMAT = 1


def write_save(engine: TokenEngine, folder: Path, with_optimizer: bool, sample_calls: int) -> None:
    """Write the model into `folder`, with all that training needs to go on if `with_optimizer` is set."""
    workers = engine.workers
    users_files = workers.on_rank_zero(lambda: _users_files(engine, folder))

    def finish(new: Path) -> None:
        record: dict[str, Any] = {"format_version": SAVE_FORMAT, "files": sorted(file.name for file in new.iterdir())}
        if with_optimizer:
            record |= {
                "steps": engine.weights_version,
                "sample_calls": sample_calls,
                "start_digest": engine.start.digest,
            }
        (new / SAVE_FILE).write_text(json.dumps(record, indent=1))
        for path in users_files:
            if not (new / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, new / path.name)

    with workers.enter_on_rank_zero(lambda: writing_folder(folder)) as new:
        engine.save(new)
        if with_optimizer:
            engine.save_optimizer(new)
        workers.on_rank_zero(lambda: finish(new))


def resume_from(engine: TokenEngine, folder: Path) -> int:
    """Load a save with its optimizer into the engine, and return the number of `sample` calls made before it."""
    if "steps" not in (record := _read_record(folder) or {}):
        raise InputError(
            f"{folder} was not written by save(..., optimizer=True), so training cannot go on where it stopped. "
            "To start from a model, pass its folder to Engine."
        )
    engine.resume(folder, record["steps"], record["start_digest"])
    return record["sample_calls"]


def _users_files(engine: TokenEngine, folder: Path) -> list[Path]:
    """List the files that the user has added to an earlier save, or raise InputError if `folder` is something else."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return []
    if (record := _read_record(folder)) is None:
        raise InputError(f"{folder} exists, and was not written by Engine.save. Choose a new or an empty folder")
    if isinstance(engine.model, PeftModel) and Path(engine.model.get_base_model().name_or_path).resolve() == folder:
        raise InputError(f"{folder} is the base model of this adapter, which needs it. Choose another folder")
    return [path for path in folder.iterdir() if path.name not in (SAVE_FILE, *record["files"])]


def _read_record(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / SAVE_FILE).read_bytes())
    except (OSError, ValueError):
        return None
