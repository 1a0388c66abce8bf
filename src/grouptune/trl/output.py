"""A script's output_dir: what to resume from, and what to do with an earlier run in it."""

import itertools
import logging
import os
from pathlib import Path

from grouptune.errors import InputError
from grouptune.runlog.samples import SAMPLES_FOLDER
from grouptune.runlog.state import STATE_FILE
from grouptune.training.checkpoints import ENGINE_FILE, Checkpoint, latest_checkpoint, open_sealed
from grouptune.training.folder import is_run

log = logging.getLogger(__name__)


def starting_point(run: Path, resume: str | os.PathLike[str] | bool | None) -> Checkpoint | None:
    if is_run(run):
        raise InputError(f"output_dir {run} holds a recipe's run; choose another")
    if not resume:
        _set_aside(run)
        return None
    candidates = list(run.glob("checkpoint-*")) if resume is True else [Path(resume)]
    foreign = [path for path in candidates if (path / "optimizer.pt").exists() and not (path / ENGINE_FILE).exists()]
    if foreign:
        raise InputError(
            f"{foreign[0]} was written by another trainer, whose pickled optimizer grouptune does not load. "
            "Pass that folder as the model to train on from its weights."
        )
    if checkpoint := latest_checkpoint(run) if resume is True else open_sealed(Path(resume)):
        return checkpoint
    raise InputError(f"there is no whole checkpoint to resume from in {run if resume is True else resume}")


def _set_aside(run: Path) -> None:
    """TRL would write over them."""
    if checkpoints := list(run.glob("checkpoint-*")):
        aside = next(path for number in itertools.count(1) if not (path := run / f"_earlier-{number}").exists())
        aside.mkdir()
        for path in filter(Path.exists, [*checkpoints, run / SAMPLES_FOLDER, run / STATE_FILE]):
            path.rename(aside / path.name)
        log.warning(f"{run} held the checkpoints of an earlier run. They are now in {aside}.")
