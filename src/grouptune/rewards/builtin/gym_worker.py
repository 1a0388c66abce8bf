"""Run reasoning-gym's checkers, several of which evaluate the answer as Python. This script runs in the sandbox.

It reads lines that each hold a row and an answer, pickled and in base64, and replies to each with [score, error].
"""

import ast
import base64
import json
import os
import pickle
import sys
from functools import partial
from typing import Any

from reasoning_gym import create_dataset


def main() -> None:
    questions, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in (0, 1, 2):  # an answer may call input() or print()
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    tasks: dict[str, Any] = {}
    print("ready", file=replies, flush=True)
    for line in questions:
        row, answer = pickle.loads(base64.b64decode(line))
        try:
            if (key := repr((row["task"], row["options"]))) not in tasks:
                tasks[key] = create_dataset(row["task"], seed=0, size=1, **row["options"])
            vars(sys.modules[type(tasks[key]).__module__])["eval"] = partial(_evaluate, answer)
            reply = float(tasks[key].score_answer(answer, row)), ""
        except Exception as error:
            reply = 0.0, f"{error!r:.200}"
        print(json.dumps(reply), file=replies, flush=True)


def _evaluate(answer: str, source: str) -> Any:
    """Replace a checker's `eval`, allowing only a literal as the answer, so that it cannot read the gold value."""
    return ast.literal_eval(source) if source.strip() == answer else eval(source, {})


if __name__ == "__main__":
    main()
