"""Write a run of each recipe in a folder, stopped at step 3, and the numbers of an unbroken run beside it.

Run this once, with the release whose format is to be kept: python tests/stored/write_runs.py FOLDER
"""

import json
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import grouptune
from grouptune.core.state import TrainerState

METRICS = ("learning_rate", "loss", "grad_norm", "weight_change")
write_row = TrainerState.log


def numbers(history):
    return {name: [row[name] for row in history if "grad_norm" in row] for name in METRICS}


def write_row_and_stop(state, metrics):
    if state.global_step == 3:
        signal.raise_signal(signal.SIGINT)
    return write_row(state, metrics)


def main(folder):
    expected = {}
    for recipe in sorted(folder.glob("*.toml")):
        result = grouptune.train(recipe)
        expected[recipe.stem], run = numbers(result.log_history), result.model_dir.parent
        shutil.rmtree(run)
        with mock.patch.object(TrainerState, "log", write_row_and_stop), suppress(KeyboardInterrupt):
            grouptune.train(recipe)
        for name in ("report.html", ".lock"):
            (run / name).unlink(missing_ok=True)
    (folder / "unbroken.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
