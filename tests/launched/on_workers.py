"""Trains each list of arguments in a JSON file, so that one launch serves many tests."""

import json
import os
import sys
from pathlib import Path

import grouptune
from grouptune.engine.optimizer import Optimizer

save, outcomes = Optimizer.save, {}


def measuring(optimizer, folder):
    outcome["state_bytes"] = sum(
        tensor.nbytes for state in optimizer.inner[0].state.values() for tensor in state.values()
    )
    save(optimizer, folder)


Optimizer.save = measuring
for name, arguments in json.loads(Path(sys.argv[1]).read_text()).items():
    outcome = outcomes[name] = {}
    try:
        grouptune.train(*arguments)
    except (grouptune.InputError, grouptune.TrainingError, KeyboardInterrupt) as error:
        outcome["error"] = str(error)
Path(f"{sys.argv[1]}.{os.environ['RANK']}").write_text(json.dumps(outcomes))
