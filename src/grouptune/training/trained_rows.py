"""A run's record of its training rows, and the warning when held-out rows are among those of an earlier stage."""

import json
import logging
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from grouptune.core.files import PARTIAL
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.row_hashes import RowHashes, hash_rows
from grouptune.data.sources.table import Table
from grouptune.recipe.settings import Recipe
from grouptune.runs.lineage import stages

log = logging.getLogger(__name__)

ROWS_FILE = "trained_rows.safetensors"


def record_trained_rows(table: Table, recipe: Recipe, is_resumed: bool) -> None:
    """Write hashes of the rows into the run's folder. Endless rows are left out: no stage holds out their seeds."""
    file = Path(recipe.output_dir, ROWS_FILE)
    if is_resumed and file.is_file():  # a resumed run has the same rows
        return
    if isinstance(table, EndlessTable) or not (hashes := hash_rows(table, recipe)):
        file.unlink(missing_ok=True)
        return
    numbered = {str(place): values for place, values in enumerate(hashes.columns.values())}
    partial = file.with_name(file.name + PARTIAL)
    save_file(numbered, partial, {"columns": json.dumps(list(hashes.columns)), "inputs": json.dumps(hashes.inputs)})
    partial.replace(file)


def warn_of_trained_rows(held_out: Table, recipe: Recipe, model: str) -> None:
    """Warn if a run that trained `model` had some of these rows among its training rows."""
    earlier = [(run.path, rows) for run in stages(model) if (rows := _read_trained_rows(run.path))]
    if not earlier or not (hashes := hash_rows(held_out, recipe)):
        return
    for run, rows in earlier:
        if (found := hashes.found_in(rows)).any():
            log.warning(
                f"{found.sum():,} of the {len(held_out):,} held-out rows are among the training rows of {run}, such as "
                f"{held_out.place(int(found.argmax()))}. Their scores flatter the model. Hold out rows that no stage "
                "trains on: give all stages the same data.eval, or the same data.train and data.hold_out."
            )


def _read_trained_rows(run: Path) -> RowHashes | None:
    if not (file := run / ROWS_FILE).is_file():  # the run is older than that file
        return None
    try:
        with safe_open(file, "np") as stored:
            names, inputs = (json.loads(stored.metadata()[key]) for key in ("columns", "inputs"))
            return RowHashes({name: stored.get_tensor(str(place)) for place, name in enumerate(names)}, inputs)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):
        log.warning(f"{file} is damaged, so the held-out rows are not compared with that run's training rows.")
        return None
