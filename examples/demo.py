"""Teach SmolLM2-135M-Instruct to pick the largest of four numbers, with GRPO and no example answers.

Arguments are recipe overrides, such as seed=1.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import grouptune

TRAIN_ROWS, HELD_OUT_ROWS, SHOWN = 2000, 200, 8
PROMPT = [
    {"role": "user", "content": "Which of these numbers is the largest? {numbers}"},
    # The model goes on from here, so what it has to learn is the task and not a format.
    {"role": "assistant", "content": "The largest number is"},
]


def make_rows(count: int) -> list[dict[str, str]]:
    """No two rows have the same numbers, so the held-out ones are new."""
    rng, rows = random.Random(0), {}
    while len(rows) < count:
        numbers = rng.sample(range(10, 100), 4)
        rows[frozenset(numbers)] = {"numbers": ", ".join(map(str, numbers)), "largest": str(max(numbers))}
    return list(rows.values())


def make_recipe(output_dir: str) -> dict:
    rows = make_rows(HELD_OUT_ROWS + TRAIN_ROWS)
    return {
        "output_dir": output_dir,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {
            "train": rows[HELD_OUT_ROWS:],
            "eval": rows[:HELD_OUT_ROWS],
            "prompt": PROMPT,
        },
        "sampling": {"group_size": 8, "max_tokens": 4},
        "rewards": [{"use": "label", "column": "largest", "name": "accuracy"}],
        "optimizer": {"learning_rate": 2e-5, "schedule": "linear"},
        "run": {"steps": 30, "prompts_per_step": 12, "save_every": 1000},
    }


def main() -> None:
    Path("runs").mkdir(exist_ok=True)
    recipe = make_recipe(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    held_out, result = recipe["data"]["eval"], grouptune.train(recipe, *sys.argv[1:])

    evaluations = [row for row in result.log_history if "eval_reward" in row]
    before, after = (read_answers(result.model_dir.parent, int(evaluations[place]["step"])) for place in (0, -1))
    print(f"\n{'The largest of':<18}{'before':<16}after")
    for row, *answers in list(zip(held_out, before, after, strict=True))[:SHOWN]:
        print(f"{row['numbers']:<18}" + "".join(f"{answer:<16}" for answer in answers))
    start, end = (f"{evaluations[p]['eval_reward']:.1%} ± {evaluations[p]['eval_reward_stderr']:.1%}" for p in (0, -1))
    print(f"\nAccuracy on {HELD_OUT_ROWS} held-out rows: {start} before, {end} after")


def read_answers(run: Path, step: int) -> list[str]:
    lines = (run / "samples" / f"eval-{step:06d}.jsonl").read_text(encoding="utf-8").splitlines()
    answers = (json.loads(line)["answers"][0] for line in lines)
    return [f"{answer['text'].strip()!r} {'right' if answer['reward'] else 'wrong'}" for answer in answers]


if __name__ == "__main__":
    main()
