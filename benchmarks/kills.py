"""Kill a run with SIGKILL at seeded random moments, finish it, and compare it bit for bit with an unbroken one."""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import tiny

import grouptune

# Forked from a process that has done nothing but the imports, a run starts at once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["grouptune.training.api"])
REWARD = "def spread(completion_ids, **_):\n    return [sum(ids) % 11 for ids in completion_ids]\n"


def recipe(folder: Path, name: str) -> dict[str, Any]:
    rows = [{"prompt": f"row {number}"} for number in range(5)]
    return {
        "output_dir": folder / name,
        "model": {"name": folder / "model"},
        "data": {"train": rows, "eval": rows},
        "sampling": {"group_size": 4, "max_tokens": 4},
        "rewards": [{"use": f"{folder / 'rewards.py'}:spread"}],
        "objective": {"beta": 0.1, "passes": 2},
        "optimizer": {"learning_rate": 1e-3, "schedule": "cosine"},
        "run": {"steps": 8, "prompts_per_step": 2, "save_every": 3, "eval_every": 4},
    }


def train_quietly(settings: dict[str, Any]) -> None:
    os.dup2(os.open(f"{settings['output_dir']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    grouptune.train(settings)


def start(settings: dict[str, Any]) -> Any:
    """Returns once the run has made its folder."""
    process = PROCESSES.Process(target=train_quietly, args=(settings,))
    process.start()
    while process.is_alive() and not settings["output_dir"].exists():
        time.sleep(0.001)
    return process


def contents(run: Path) -> list[Any]:
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    rows = [{key: value for key, value in row.items() if "time" not in key and "second" not in key} for row in history]
    files = [*run.glob("samples/*"), *run.glob("final/*.safetensors"), *run.glob("checkpoint-8/*.safetensors")]
    return [rows, {str(file.relative_to(run)): file.read_bytes() for file in files}]


def is_saving(run: Path) -> bool:
    return any(path.is_dir() for path in run.glob("*.partial"))


def kill_and_finish(folder: Path, kills: int) -> Counter[str]:
    tiny.save_model(folder / "model")
    (folder / "rewards.py").write_text(REWARD)
    process, begun = start(recipe(folder, "whole")), time.perf_counter()
    process.join()
    duration, expected, counts = time.perf_counter() - begun, contents(folder / "whole"), Counter[str]()
    for seed in range(10 * kills):
        rng, settings = random.Random(seed), recipe(folder, f"killed-{seed}")
        process, run = start(settings), settings["output_dir"]
        time.sleep(rng.uniform(0, duration))
        if seed % 3 == 0:  # a save is short, so a third of the kills wait for one
            while process.is_alive() and not is_saving(run):
                time.sleep(0.0005)
            time.sleep(rng.uniform(0, 0.01))
        process.kill()
        process.join()
        if not process.exitcode:  # it had finished
            continue
        counts.update({"kills": 1, "during a save": is_saving(run)})
        (process := start(settings)).join()
        if process.exitcode or contents(run) != expected:
            sys.exit(f"Seed {seed} gave another run:\n{Path(f'{run}.log').read_text()}")
        if counts["kills"] == kills:
            break
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    with tempfile.TemporaryDirectory() as folder:
        counts = kill_and_finish(Path(folder), parser.parse_args().kills)
    print(f"{counts['kills']} kills, {counts['during a save']} during a save: each finished run is the unbroken one")


if __name__ == "__main__":
    main()
