"""A run's model, written so that plain transformers loads it."""

import logging
import os
from pathlib import Path

from grouptune.errors import InputError
from grouptune.models.loading import load_info, load_plain_model
from grouptune.models.saving import save_model
from grouptune.runlog.files import writing_folder
from grouptune.runs.checkpoints import final_model, latest_checkpoint
from grouptune.runs.folder import FINAL_FOLDER

log = logging.getLogger(__name__)


def export_model(run: str | os.PathLike[str], folder: str | os.PathLike[str], trust_remote_code: bool) -> None:
    source, target = Path(run).resolve(), Path(folder).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{folder} exists already; export writes a new folder")
    name = newest_model(source) or str(source)
    # A script's save_model writes beside its checkpoints, which may be from a later run.
    saved_at = [path.stat().st_mtime_ns for path in source.glob("*model*.safetensors")]
    if saved_at and max(saved_at) >= Path(name).stat().st_mtime_ns:
        name = str(source)
    info = load_info(name, trusted=trust_remote_code)
    model = load_plain_model(name, trust_remote_code)
    with writing_folder(target) as partial:
        save_model(partial, model, info.tokenizer, info.stop_ids, info.processor)
    log.info(f"Exported {name} to {target}")


def newest_model(run: Path) -> str | None:
    """The folder of a run's final model or of its latest checkpoint, whichever has taken more steps."""
    saved = [model for model in (final_model(run / FINAL_FOLDER), latest_checkpoint(run)) if model]
    return str(max(saved, key=lambda model: model.step).path) if saved else None
