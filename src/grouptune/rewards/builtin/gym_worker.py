"""Runs reasoning-gym's checkers in a process of its own, which can be killed: several of them evaluate the answer.

Reads a line with a row and an answer, pickled and in base64, and writes one of JSON: [score, error].
"""

import base64
import json
import os
import pickle
import sys
from typing import Any

from reasoning_gym import create_dataset


def main() -> None:
    questions, sys.stdin = sys.stdin, open(os.devnull)  # noqa: SIM115 (an answer may call input())
    replies, sys.stdout = sys.stdout, sys.stderr
    tasks: dict[str, Any] = {}
    print("ready", file=replies, flush=True)
    for line in questions:
        row, answer = pickle.loads(base64.b64decode(line))
        try:
            if (key := repr((row["task"], row["options"]))) not in tasks:
                tasks[key] = create_dataset(row["task"], seed=0, size=1, **row["options"])
            reply = float(tasks[key].score_answer(answer, row)), ""
        except Exception as error:
            reply = 0.0, f"{error!r:.200}"
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
