"""From a saved model back to the run that trained it, and to the runs before that."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.models.loading.fingerprints import network_fingerprint
from grouptune.models.loading.sources import Source
from grouptune.models.lora.base_models import BASE_FILE, require_same_base
from grouptune.runs.checkpoints import FINAL_FOLDER
from grouptune.runs.fingerprints import START, find_changes, find_origins
from grouptune.runs.folder import SavedRun, is_run

log = logging.getLogger(__name__)


def run_of(name: str) -> SavedRun | None:
    """The run that `name` is, or whose final model or checkpoint it is. None for any other model."""
    path = Path(name)
    is_inside = path.name == FINAL_FOLDER or path.name.startswith("checkpoint-")
    folder = path.parent if is_inside and not is_run(path) else path
    try:
        return SavedRun.read(folder) if is_run(folder) else None
    except InputError:  # its models are of use all the same
        return None


def stages(name: str) -> Iterator[SavedRun]:
    """The runs that trained the model `name`, from the last to the first."""
    seen = set()
    while (run := run_of(name)) and run.path.resolve() not in seen:
        yield run
        seen.add(run.path.resolve())
        name = run.settings[START]


def check_origins(name: str) -> None:
    """Before the saved model `name` is used: refuse an adapter on a changed base, and warn of any other change."""
    if os.path.isfile(os.path.join(name, BASE_FILE)) and (base := Source(name).base()) and os.path.isdir(base.name):
        require_same_base(Path(name), base.name, network_fingerprint(base))  # the Hub's is checked once it is loaded
    if run := run_of(name):
        for change in find_changes(run.origins, find_origins(run.settings)):
            log.warning(
                f"{run.path}: {change}. The run's model and logged scores come from the old one. "
                "To build on the new one, train again with another output_dir."
            )
