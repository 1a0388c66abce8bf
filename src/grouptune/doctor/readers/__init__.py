"""Read a run's log from disk.

Each log format has a module here, which finds its file and parses it into the fields that `RunLog.from_state` takes.
To support another format, add such a module and call it from `read_log`. Its metric names go in `log.Metric`.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.doctor.log import RunLog
from grouptune.doctor.readers import trainer_state
from grouptune.doctor.settings import KnownSettings
from grouptune.runs.record import SavedRun


def read_log(path: str | Path) -> RunLog:
    """Read the log of a run, given its trainer_state.json, one of its checkpoints or its folder."""
    try:
        file = trainer_state.find(Path(path))
        log = replace(RunLog.from_state(trainer_state.parse(file), str(path)), folder=trainer_state.run_folder(file))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if log.folder and (saved := SavedRun.find(log.folder)):
        with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError):  # a damaged recipe is ignored
            return replace(log, dialect="recipe", settings=KnownSettings.of_recipe(saved.recipe, saved.data_digests))
    return log
