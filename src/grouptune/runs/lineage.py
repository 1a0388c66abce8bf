"""Runs that are built on other runs: tracing a model back through its stages, and keeping the models in between."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from grouptune.core.files import PARTIAL
from grouptune.core.fingerprints import KEPT_PREFIX, Fingerprint, Fingerprinter
from grouptune.runs.checkpoints import ENGINE_FILE, FINAL_FOLDER, PROGRESS_FILE
from grouptune.runs.fingerprints import START, find_changes, find_origins, model_folder
from grouptune.runs.record import SavedRun, is_run

log = logging.getLogger(__name__)


def is_model_of_run(folder: Path) -> bool:
    """Return whether `folder` is named like a run's final model, one of its checkpoints or a model that it kept."""
    return (folder.name == FINAL_FOLDER or folder.name.startswith(("checkpoint-", KEPT_PREFIX))) and not is_run(folder)


def run_of(name: str) -> SavedRun | None:
    """Return the record of the run that `name` is, or that saved the model `name`. Other models have none."""
    return SavedRun.find(Path(name).parent if is_model_of_run(Path(name)) else Path(name))


def stages(name: str) -> Iterator[SavedRun]:
    """Yield the runs that trained the model `name`, from the last to the first."""
    seen = set()
    while (run := run_of(name)) and run.path.resolve() not in seen:
        yield run
        seen.add(run.path.resolve())
        name = run.settings[START]


def keep_model(name: str | Path, fingerprint: Fingerprint) -> Path | None:
    """Give a run's model a second, lasting folder in that run, so that extending or pruning the run cannot lose it.

    Returns that folder, or None if `name` is no model of a run. The weights are hard links where the file system has
    them, so they take no room until the original is gone.
    """
    folder = model_folder(name)
    if "weights" not in fingerprint.parts or not is_model_of_run(folder) or not is_run(folder.parent):
        return None
    kept = fingerprint.kept_folder(folder)
    if not kept.is_dir() and os.access(folder.parent, os.W_OK):  # a read-only run cannot be extended either
        # Several later stages may start at once, so each fills a folder of its own, and the first rename wins.
        with tempfile.TemporaryDirectory(PARTIAL, kept.name, folder.parent) as partial:
            for_resuming = shutil.ignore_patterns(PROGRESS_FILE, "optimizer*", "reference*")
            copy = shutil.copytree(folder, Path(partial, "model"), ignore=for_resuming, copy_function=_link_or_copy)
            try:
                copy.rename(kept)
            except OSError:
                if not kept.is_dir():
                    raise
    return kept


def _link_or_copy(source: str, target: str) -> None:
    if source.endswith(".safetensors"):  # the small files are copied, because users edit them in place
        with suppress(OSError):
            return os.link(source, target)
    shutil.copy(source, target)


def replaced_models(run: SavedRun) -> dict[str, str]:
    """Return, by recipe key, the kept folder of each model that `run` began with and an earlier run has replaced."""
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
