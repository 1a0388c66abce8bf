"""Run folders that are written, not trained, for the tests of the report."""

import copy
import json
from functools import reduce
from pathlib import Path

RECIPE = json.loads((Path(__file__).parent / "format-1" / "run" / "recipe.json").read_text())


def write_run(folder, rows, settings=None, held_out_rows="same rows", **state):
    """A run with the log `rows`. `settings` changes its recipe by dotted key; with None it has no recipe."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows, **state}))
    if settings is not None:
        saved = copy.deepcopy(RECIPE)
        saved["data_digests"]["data.eval"] = held_out_rows
        for key, value in settings.items():
            *tables, last = (int(part) if part.isdigit() else part for part in key.split("."))
            reduce(lambda table, name: table[name], tables, saved["recipe"])[last] = value
        (folder / "recipe.json").write_text(json.dumps(saved))
    return folder


def evaluations(scores, metric="eval_reward", error=0.01):
    """The rows of a finished run that was evaluated every ten steps, from step 0."""
    rows = [{"step": 10 * number, metric: score, f"{metric}_stderr": error} for number, score in enumerate(scores)]
    return [*rows, {"step": rows[-1]["step"], "train_runtime": 1}]
