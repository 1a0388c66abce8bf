"""Trace a model back through the runs that trained it, and preserve the models that later runs are built on."""

import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from grouptune.core.files import PARTIAL
from grouptune.core.fingerprints import Fingerprint, Fingerprinter, is_inner_model
from grouptune.runs.checkpoints import ENGINE_FILE, copy_model
from grouptune.runs.fingerprints import START, find_changes, find_origins, model_folder
from grouptune.runs.record import SavedRun, is_run

log = logging.getLogger(__name__)


def is_model_of_run(folder: Path) -> bool:
    """Return whether `folder` is a model inside a run, such as its `final`, and not a run with such a name."""
    return is_inner_model(folder) and not is_run(folder)


def run_of(name: str) -> SavedRun | None:
    """Return the record of the run whose folder is `name` or that saved the model `name`, or None if there is none."""
    return SavedRun.find(Path(name).parent if is_model_of_run(Path(name)) else Path(name))


def stages(name: str) -> Iterator[SavedRun]:
    """Yield the runs that trained the model `name`, from the last to the first."""
    seen = set()
    while (run := run_of(name)) and run.path.resolve() not in seen:
        yield run
        seen.add(run.path.resolve())
        name = run.settings[START]


def keep_model(name: str, fingerprint: Fingerprint) -> None:
    """Keep a lasting copy of the model `name` if a run saved it, because that run may be extended or pruned."""
    folder = model_folder(name)
    # A read-only run cannot be extended either.
    if is_model_of_run(folder) and (folder / ENGINE_FILE).is_file() and os.access(folder.parent, os.W_OK):
        _keep(folder, fingerprint)


def keep_before_replacing(folder: Path, fingerprinter: Fingerprinter) -> None:
    """Keep a lasting copy of the model in `folder`, if there is one, and tell the user where."""
    if folder.is_dir() and (kept := _keep(folder, fingerprinter.model(str(folder.absolute()), None))):
        log.info(f"The model so far in {folder} stays in {kept}. You may delete that if no other model is built on it.")


def _keep(folder: Path, fingerprint: Fingerprint) -> Path | None:
    """Copy a model to the folder that its fingerprint names, unless it is there already."""
    if "weights" not in fingerprint.parts:
        return None
    if not (kept := fingerprint.kept_folder(folder)).is_dir():
        # Several later stages may start at once, so each fills a folder of its own, and the first rename wins.
        with tempfile.TemporaryDirectory(PARTIAL, kept.name, kept.parent) as partial:
            copy_model(folder, copy := Path(partial, "model"))
            try:
                copy.rename(kept)
            except OSError:
                if not kept.is_dir():
                    raise
    return kept


def replaced_models(run: SavedRun) -> dict[str, str]:
    """Find the models that `run` began with and that have since been overwritten. Return their kept copies by key."""
    found = {}
    for key, fingerprint in run.origins.items():
        if "weights" in fingerprint.parts and isinstance(name := run.settings.get(key), str):
            folder = model_folder(name)
            if (kept := fingerprint.kept_folder(folder)).is_dir() and _manifest(kept) != _manifest(folder):
                found[key] = str(kept)
    return found


def _manifest(model: Path) -> bytes | None:
    return file.read_bytes() if (file := model / ENGINE_FILE).is_file() else None


def warn_of_changed_origins(name: str, fingerprinter: Fingerprinter) -> None:
    """Warn of each model or file that has changed since the run that saved the model `name` began."""
    if run := run_of(name):
        for change in find_changes(run.origins, find_origins(run.settings, fingerprinter)):
            log.warning(
                f"{run.path}: {change}. The run's model and logged scores come from the old one. "
                "To build on the new one, train again with another output_dir."
            )
