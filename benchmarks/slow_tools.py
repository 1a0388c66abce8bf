"""Count the episodes that are trained in an hour when tools are slow, for several values of sampling.max_staleness.

The workload is `agent` with 4 rows a step and no KL penalty. An observation takes 0.5 s, and one in 20 takes 15 s.
"""

import argparse
import random
import sys
import tempfile
import time
from statistics import fmean
from typing import Any

from workloads import AGENT_TURNS, GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS, Agent, rows

import grouptune

PROMPTS_PER_STEP = 4
USUAL_SECONDS, SLOW_SECONDS, SLOW_SHARE = 0.5, 15.0, 0.05


class SlowAgent(Agent):
    def step(self, text: str) -> tuple[str, float, bool]:
        time.sleep(SLOW_SECONDS if random.random() < SLOW_SHARE else USUAL_SECONDS)
        return super().step(text)


def train(model: str, max_staleness: int, steps: int) -> list[dict[str, Any]]:
    """Return the log's row of each step."""
    agent = WORKLOADS["agent"]
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "output_dir": folder,
            "model": {"name": model},
            "data": {"train": rows("agent", steps * PROMPTS_PER_STEP // agent.prompts_per_step), "shuffle": False},
            "environment": {"use": SlowAgent, "max_turns": AGENT_TURNS},
            "sampling": {
                "group_size": GROUP_SIZE,
                "max_tokens": agent.max_tokens,
                "max_staleness": max_staleness,
            },
            "objective": {"loss": "dapo", "beta": 0.0},
            "optimizer": {"learning_rate": LEARNING_RATE},
            "run": {"steps": steps, "prompts_per_step": PROMPTS_PER_STEP},
        }
        return grouptune.train(recipe).log_history[:-1]  # without the summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 3])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    print("| `max_staleness` | Episodes an hour | Step | Sampling | Of that, waiting | Update | Mean staleness |")
    print("| --- " * 7 + "|")
    for most in options.staleness:
        # Above 0 the first step also samples for later ones, so leaving it out would flatter those runs.
        log = train(options.model, most, options.steps)[0 if most else 1 :]
        names = "step_time", "time/sample", "time/waiting", "time/update", "staleness/mean"
        means = [fmean(row.get(name, 0) for row in log) for name in names]
        rate = 3600 / means[0] * PROMPTS_PER_STEP * GROUP_SIZE
        print(f"| {most} | {rate:,.0f} | " + " | ".join(f"{mean:.1f}" for mean in means) + " |", flush=True)
        print("Steps:", *(f"{row['step_time']:.1f}" for row in log), file=sys.stderr)


if __name__ == "__main__":
    main()
