"""Train one workload with grouptune, and print its timings as one line of JSON."""

import argparse
import json
import tempfile

from workloads import GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS, prompts, random_reward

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
            "output_dir": folder,
            "model": {"name": MODEL, "dtype": options.dtype},
            "data": {
                "train": [{"prompt": chat} for chat in prompts(options.workload, options.steps)],
                "shuffle": False,
            },
            "sampling": {"group_size": GROUP_SIZE, "max_tokens": workload.max_tokens},
            "rewards": [{"use": random_reward}],
            "objective": {"loss": "dapo", "beta": workload.beta},
            "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "linear"},
            "run": {"steps": options.steps, "prompts_per_step": workload.prompts_per_step},
        }
        history = grouptune.train(recipe, *options.set).log_history[:-1]  # without the summary
    stages = [{key: round(value, 2) for key, value in row.items() if key.startswith("time/")} for row in history]
    timings = {
        "step_times": [row["step_time"] for row in history],
        "answer_lengths": [row["completions/mean_length"] for row in history],
        "stages": stages,
    }
    print(json.dumps(timings))


if __name__ == "__main__":
    main()
