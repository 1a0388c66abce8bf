"""Times each command from launch to exit, on the demo's task with LoRA. docs/reference/benchmarks.md has the method."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import LARGE_MODEL, LORA_RANK, MODEL

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

CASES = {"usual": (MODEL, 1), "rows": (MODEL, 10), "large": (LARGE_MODEL, 1)}  # with a factor for the rows
COMMANDS = {
    "start-up": "train recipe.toml run.steps=1 run.prompts_per_step=1",
    "check": "check recipe.toml data.eval=held_out.jsonl output_dir=unused",
    "eval": "eval run data.eval=held_out.jsonl",
    "generate": "generate run held_out.jsonl --output answers.jsonl",
    "export": "export run exported",
}
RECIPE = """
output_dir = "run"
model.name = "{model}"
adapter.rank = {rank}
data.train = "train.jsonl"
data.prompt = "Which of these numbers is the largest? {{numbers}}"
sampling.max_tokens = 16
rewards = [{{ use = "label", column = "largest" }}]
run.steps = 30
"""


def write_project(folder: Path, model: str, factor: int) -> None:
    from demo import HELD_OUT_ROWS, TRAIN_ROWS, make_rows

    rows = [json.dumps(row) + "\n" for row in make_rows(factor * (HELD_OUT_ROWS + TRAIN_ROWS))]
    (folder / "held_out.jsonl").write_text("".join(rows[: factor * HELD_OUT_ROWS]))
    (folder / "train.jsonl").write_text("".join(rows[factor * HELD_OUT_ROWS :]))
    (folder / "recipe.toml").write_text(RECIPE.format(model=model, rank=LORA_RANK))


def timed(command: str, folder: Path) -> str:
    """Run one command of grouptune, and describe its time and peak memory."""
    arguments, start = [sys.executable, "-m", "grouptune", *command.split()], time.perf_counter()
    with subprocess.Popen(arguments, cwd=folder, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"grouptune {command} failed")
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return f"{time.perf_counter() - start:.1f} s, {gigabytes:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    print("| | " + " | ".join(COMMANDS) + " |")
    for name in parser.parse_args().only or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write_project(folder := Path(scratch), *CASES[name])
            print(f"| {name} | " + " | ".join(timed(each, folder) for each in COMMANDS.values()) + " |", flush=True)


if __name__ == "__main__":
    main()
