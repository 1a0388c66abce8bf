"""Record which rows a run trains on, so that later stages do not count them as held out."""

import json
import logging
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from grouptune.core.files import write_file
from grouptune.core.tasks import task_file
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.row_hashes import RowHashes, hash_rows
from grouptune.data.sources.table import Table
from grouptune.recipe.settings import Recipe
from grouptune.runs.lineage import stages

log = logging.getLogger(__name__)

ROWS_FILE = "trained_rows.safetensors"


def record_trained_rows(task: str, table: Table, recipe: Recipe, is_resumed: bool) -> None:
    """Write hashes of a task's training rows into the run's folder. Endless rows are skipped, as none is held out."""
    file = Path(recipe.output_dir, task_file(task, ROWS_FILE))
    if is_resumed and file.is_file():  # a resumed run has the same rows
        return
    if isinstance(table, EndlessTable) or not (hashes := hash_rows(table, recipe.data_request)):
        file.unlink(missing_ok=True)
        return
    numbered = {str(place): values for place, values in enumerate(hashes.columns.values())}
    names = {"columns": json.dumps(list(hashes.columns)), "inputs": json.dumps(hashes.inputs)}
    write_file(file, save(numbered, names))


def earlier_trained_rows(model: str) -> dict[str, RowHashes]:
    """Return the hashes of the training rows of each run that went into a model, by the run's folder and task."""
    files = {
        f"{run.path}{f' (task {task})' if task else ''}": run.path / task_file(task, ROWS_FILE)
        for run in stages(model)
        for task in run.tasks
    }
    return {name: rows for name, file in files.items() if (rows := _read_trained_rows(file))}


def _read_trained_rows(file: Path) -> RowHashes | None:
    if not file.is_file():  # the run is older than that file
        return None
    try:
        with safe_open(file, "np") as stored:
            names, inputs = (json.loads(stored.metadata()[key]) for key in ("columns", "inputs"))
            return RowHashes({name: stored.get_tensor(str(place)) for place, name in enumerate(names)}, inputs)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):
        log.warning(f"{file} is damaged, so the held-out rows are not compared with that run's training rows.")
        return None
