"""Manages a script's `output_dir`, so that neither an earlier run in it nor the trained model is lost."""

import itertools
import logging
import os
from pathlib import Path

from grouptune.core.errors import InputError, first_line
from grouptune.core.files import remove_folder, writing_folder
from grouptune.core.state import STATE_FILE
from grouptune.engine.engine import TokenEngine
from grouptune.models.loading.pretrained import FINGERPRINTER
from grouptune.models.lora.adapters import ADAPTER_CONFIG
from grouptune.runs.checkpoints import ENGINE_FILE, Checkpoint, latest_checkpoint, open_checkpoint
from grouptune.runs.lineage import keep_before_replacing
from grouptune.runs.record import is_run
from grouptune.runs.samples import SAMPLES_FOLDER

log = logging.getLogger(__name__)

SPARE_FOLDER = "_last-model"


def checkpoints_meant(run: Path, resume: str | os.PathLike[str] | bool | None) -> list[Path]:
    """Return the checkpoint folders that a script's `resume_from_checkpoint` could refer to."""
    return list(run.glob("checkpoint-*")) if resume is True else [Path(resume)] if resume else []


def checkpoint_to_resume(
    run: Path, resume: str | os.PathLike[str] | bool | None, base: str | None
) -> Checkpoint | None:
    """Return the checkpoint to resume from. For a fresh run, move earlier checkpoints aside and return None.

    `base` is the base model of the adapter that will be trained, if any.
    """
    if is_run(run):
        raise InputError(f"output_dir {run} holds a recipe's run; choose another")
    if not resume:
        checkpoints = list(run.glob("checkpoint-*"))
        if base and Path(base).resolve() in map(Path.resolve, [*checkpoints, run / SPARE_FOLDER]):
            raise InputError(f"the adapter's base model {base} is in the way of its checkpoints; change output_dir")
        if models := [*checkpoints, *run.glob(SPARE_FOLDER)]:
            _set_aside(run, [*models, run / SAMPLES_FOLDER, run / STATE_FILE])
        return None
    candidates = checkpoints_meant(run, resume)
    foreign = [path for path in candidates if (path / "optimizer.pt").exists() and not (path / ENGINE_FILE).exists()]
    if foreign:
        raise InputError(
            f"{foreign[0]} was written by another trainer, whose pickled optimizer grouptune does not load. "
            "Pass that folder as the model to train on from its weights."
        )
    if checkpoint := latest_checkpoint(run) if resume is True else open_checkpoint(Path(resume)):
        return checkpoint
    raise InputError(f"there is no whole checkpoint to resume from in {run if resume is True else resume}")


def save_spare_copy(engine: TokenEngine, run: Path) -> Path | None:
    """Save a trained model that has no checkpoint, in case the script fails before it saves. Return the folder."""
    try:
        with engine.workers.enter_on_rank_zero(lambda: writing_folder(run / SPARE_FOLDER)) as folder:
            engine.save(folder)
    except Exception as error:  # such as a full disk. The script has the model, and may save it elsewhere
        log.warning(f"No spare copy of the trained model could be written in {run}: {first_line(error)}")
        return None
    log.info(f"The trained model is in {run / SPARE_FOLDER}, until save_model() is called.")
    return (run / SPARE_FOLDER).resolve()


def remove_spare_copy(spare: Path | None, saved_to: Path) -> None:
    """Delete the spare copy of a trained model, now that the script has saved that model to another folder."""
    if spare and spare.is_dir() and not saved_to.resolve().is_relative_to(spare):
        remove_folder(spare)


def make_room(folder: Path, base: str | None, is_own: bool) -> None:
    """Prepare `folder` for saving a model, or an adapter on `base`. `is_own` says that this trainer last saved there.

    An old adapter would be loaded in place of a full model, so it is moved aside. An old full model may be the base of
    someone's adapter, so a copy of it is kept.
    """
    if base is None and (folder / ADAPTER_CONFIG).exists():
        _set_aside(folder, list(folder.glob("adapter_*")))
    if base is None and not is_own and (weights := [*folder.glob("model.safetensors"), *folder.glob("model-*-of-*")]):
        keep_before_replacing(folder, FINGERPRINTER)
        for file in weights:  # so that the new ones are never written through a hard link
            file.unlink()


def _set_aside(folder: Path, paths: list[Path]) -> None:
    aside = next(path for number in itertools.count(1) if not (path := folder / f"_earlier-{number}").exists())
    aside.mkdir()
    for path in filter(Path.exists, paths):
        path.rename(aside / path.name)
    log.warning(f"{folder} held files of an earlier run, such as {paths[0].name}. They are now in {aside}.")
