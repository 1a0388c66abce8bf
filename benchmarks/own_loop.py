"""Train the demo's task as a recipe and with examples/grpo_loop.py, and compare their steps and scores.

Both take the same rows in the same order, each in a fresh process. The first step of each is left out.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import demo
import grpo_loop

import grouptune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMIZER = {"learning_rate": 2e-5, "schedule": "linear"}
STEPS, PER_STEP = grpo_loop.STEPS, grpo_loop.PROMPTS_PER_STEP
ROWS = demo.make_rows(demo.HELD_OUT_ROWS + STEPS * PER_STEP)


def as_recipe(seed: int) -> tuple[list[float], float]:
    held_out, train = ROWS[: demo.HELD_OUT_ROWS], ROWS[demo.HELD_OUT_ROWS :]
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "output_dir": folder,
            "seed": seed,
            "model": {"name": MODEL},
            "data": {"train": train, "eval": held_out, "prompt": demo.PROMPT, "shuffle": False},
            "sampling": {"group_size": grpo_loop.GROUP_SIZE, "max_tokens": 4},
            "rewards": [{"use": "label", "column": "largest"}],
            "optimizer": OPTIMIZER,
            "run": {"steps": STEPS, "prompts_per_step": PER_STEP, "baselines": False},
        }
        log = grouptune.train(recipe).log_history
    scores = [row["eval_reward"] for row in log if "eval_reward" in row]
    return [row["step_time"] for row in log if "step_time" in row], scores[-1]


def as_loop(seed: int) -> tuple[list[float], float]:
    rows = [[int(number) for number in row["numbers"].split(", ")] for row in ROWS]
    held_out, train = rows[: demo.HELD_OUT_ROWS], rows[demo.HELD_OUT_ROWS :]
    engine, seconds = grouptune.Engine(MODEL, optimizer=OPTIMIZER, steps=STEPS, seed=seed), []
    for step in range(STEPS):
        start = time.perf_counter()
        grpo_loop.train_step(engine, train[step * PER_STEP :][:PER_STEP])
        seconds.append(time.perf_counter() - start)
    return seconds, grpo_loop.play(engine, held_out, temperature=0)[1].mean().item()


def main() -> None:
    if sys.argv[1:]:
        print(json.dumps({"recipe": as_recipe, "loop": as_loop}[sys.argv[1]](int(sys.argv[2]))))
        return
    print("| | Seed | Mean step, s | Held-out accuracy |\n| --- | --- | --- | --- |")
    for seed in range(3):
        for kind in ("recipe", "loop"):
            done = subprocess.run([sys.executable, __file__, kind, str(seed)], capture_output=True, check=True)
            seconds, score = json.loads(done.stdout.splitlines()[-1])
            print(f"| {kind} | {seed} | {fmean(seconds[1:]):.3f} | {score:.1%} |", flush=True)


if __name__ == "__main__":
    main()
