"""Teach SmolLM2-135M-Instruct arithmetic with GRPO and the `math` reward. docs/examples.md gives the results.

Arguments are recipe overrides, such as seed=1.
"""

import itertools
import random
import sys

import grouptune

HELD_OUT_ROWS = 300
PROMPT = "Calculate {problem}. Give only the result."


def make_rows() -> list[dict[str, str]]:
    """Each pair of numbers comes once, in one order, so the held-out problems are new."""
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in itertools.combinations(range(10, 100), 2)]
    rng.shuffle(pairs)
    return [{"problem": f"{a} + {b}", "answer": str(a + b)} for a, b in pairs]


def main() -> None:
    rows = make_rows()
    recipe = {
        "output_dir": "runs/arithmetic",
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": rows[HELD_OUT_ROWS:], "eval": rows[:HELD_OUT_ROWS], "prompt": PROMPT},
        "sampling": {"group_size": 16, "max_tokens": 16},
        "rewards": [{"use": "math"}],
        "optimizer": {"learning_rate": 1e-5, "schedule": "linear"},
        "run": {"steps": 40, "prompts_per_step": 8, "save_every": 1000},
    }
    history = grouptune.train(recipe, *sys.argv[1:]).log_history
    evaluations = [row for row in history if "eval_reward" in row]
    before, *_, after = (f"{row['eval_reward']:.1%} ± {row['eval_reward_stderr']:.1%}" for row in evaluations)
    print(f"Accuracy on {HELD_OUT_ROWS} held-out problems: {before} before, {after} after")


if __name__ == "__main__":
    main()
