"""Train one workload with grouptune, and print its timings as one line of JSON."""

import argparse
import json
import tempfile
from itertools import pairwise

from limit import work_of
from workloads import (
    AGENT_TURNS,
    GROUP_SIZE,
    LEARNING_RATE,
    LORA_RANK,
    TEACHER,
    WORKLOADS,
    Agent,
    http_agent,
    lengths,
    random_reward,
    rows,
)

import grouptune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    workload = WORKLOADS[options.workload]
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "method": workload.method,
            "output_dir": folder,
            "model": {"name": workload.model, "dtype": options.dtype},
            "data": {"train": rows(options.workload, options.steps), "shuffle": False},
            "images": {"tower": "trained", "processor": {"do_image_splitting": False}},
            "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "linear"},
            "run": {"steps": options.steps, "prompts_per_step": workload.prompts_per_step},
        }
        if options.workload == "agent":
            recipe["environment"] = {"use": Agent, "max_turns": AGENT_TURNS}
        if options.workload == "agent-http":
            recipe["agent"] = {"use": http_agent}
        if workload.has_lora:
            recipe["adapter"] = {"rank": LORA_RANK}
        if workload.max_tokens:
            recipe["sampling"] = {"group_size": GROUP_SIZE, "max_tokens": workload.max_tokens}
        if workload.method == "grpo":
            recipe["rewards"] = [{"use": random_reward}]
            recipe["objective"] = {"loss": "dapo", "beta": workload.beta}
        elif workload.method == "distill":
            recipe["distillation"] = {"teacher": TEACHER}
        elif workload.method == "dpo":
            recipe["preference"] = {"beta": workload.beta}
        else:
            recipe["data"]["max_length"] = workload.max_length
        history = grouptune.train(recipe, *options.set).log_history[:-1]  # without the summary
    stages = [{key: round(value, 2) for key, value in row.items() if key.startswith("time/")} for row in history]
    timings = {
        "step_times": [row["step_time"] for row in history],
        "answer_lengths": lengths(history, workload),
        "stages": stages,
        "work": [work_of(row, before, workload) for before, row in pairwise([{"num_tokens": 0}, *history])],
    }
    print(json.dumps(timings))


if __name__ == "__main__":
    main()
