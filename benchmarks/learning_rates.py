"""Trials behind the default learning rates: short runs of SmolLM2-135M-Instruct, scored on validation rows.

    python benchmarks/learning_rates.py DATA results.jsonl

DATA holds `chat/` (Dolly) and `emotion/` (GoEmotions), each with train.jsonl and validation.jsonl. Trials that
results.jsonl already has are not run again. docs/reference/recipes.md gives the results.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grouptune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = dict[str, Any]

TABLES = {
    "staff": ["age", "salary", "rank"],
    "books": ["year", "price", "pages"],
    "cars": ["speed", "weight", "seats"],
    "shops": ["sales", "size", "rent"],
}
AGGREGATES = {"highest": "MAX", "lowest": "MIN", "average": "AVG", "total": "SUM"}
COMPARISONS = {"above": ">", "below": "<", "exactly": "="}
EMOTIONS = ["anger", "disgust", "fear", "joy", "neutral", "sadness", "surprise"]


def query(rng: random.Random) -> Row:
    table, aggregate, comparison = (rng.choice(list(each)) for each in (TABLES, AGGREGATES, COMPARISONS))
    (wanted, tested), limit = rng.sample(TABLES[table], 2), rng.randrange(1, 10)
    condition = f"{tested} {COMPARISONS[comparison]} {limit}"
    return {
        "prompt": f"SQL: {aggregate} {wanted} of {table} with {tested} {comparison} {limit}",
        "gold": f"SELECT {AGGREGATES[aggregate]}({wanted}) FROM {table} WHERE {condition}",
    }


def addition(rng: random.Random) -> Row:
    first, second = rng.randrange(2, 50), rng.randrange(2, 50)
    return {"prompt": f"Calculate {first} + {second}. Give only the result.", "gold": str(first + second)}


def extreme(rng: random.Random) -> Row:
    numbers, (word, pick) = rng.sample(range(10), 3), rng.choice([("smallest", min), ("largest", max)])
    return {
        "prompt": f"Which is the {word}: {', '.join(map(str, numbers))}? Give only the number.",
        "gold": str(pick(numbers)),
        "wrong": str(rng.choice([number for number in numbers if number != pick(numbers)])),
    }


def generated(make: Callable[[random.Random], Row], training: int, validation: int) -> tuple[list[Row], list[Row]]:
    """Return training and validation rows that have no prompt in common."""
    rng, rows = random.Random(0), dict[str, Row]()
    while len(rows) < training + validation:
        row = make(rng)
        rows[row["prompt"]] = row
    distinct = list(rows.values())
    return distinct[:training], distinct[training:]


def stored(folder: Path, make: Callable[[Row], Row | None], training: int, validation: int) -> list[list[Row]]:
    """Return the first training and validation rows for which `make` gives a row."""
    return [
        list(filter(None, map(make, map(json.loads, (folder / name).read_text().splitlines()))))[:count]
        for name, count in (("train.jsonl", training), ("validation.jsonl", validation))
    ]


def short_chat(row: Row) -> Row | None:
    """Split a short chat, so that only the answer counts in the loss."""
    asked, answer = row["messages"]
    return {"prompt": [asked], "completion": [answer]} if len(asked["content"] + answer["content"]) < 200 else None


def emotion_pair(row: Row) -> Row | None:
    wrong = random.Random(row["text"]).choice([label for label in EMOTIONS if label != row["label"]])
    return (
        {"prompt": f"Name the emotion: {row['text']}", "gold": row["label"], "wrong": wrong}
        if len(row["text"]) < 60
        else None
    )


def exact(completions: list[Any], gold: list[str], **_: Any) -> list[float]:
    return [float(_text(answer).strip() == right) for answer, right in zip(completions, gold, strict=True)]


def last_number(completions: list[Any], gold: list[str], **_: Any) -> list[float]:
    """Pay for the right number at the end, and as much again if it stands alone."""
    words = [_text(answer).strip(" .\n").split() for answer in completions]
    return [(each[-1:] == [right]) / 2 + (each == [right]) / 2 for each, right in zip(words, gold, strict=True)]


def _text(answer: Any) -> str:
    return answer if isinstance(answer, str) else answer[-1]["content"]


def recipe(method: str, rows: Any, columns: Callable[[Row], Row], steps: int, **tables: Any) -> dict[str, Any]:
    training, validation = ([columns(row) for row in part] for part in rows)
    data = {"train": training, "eval": validation}
    return {"method": method, "model": {"name": MODEL}, "data": data, "run": {"steps": steps}, **tables}


def question(row: Row) -> Row:
    return {"prompt": [{"role": "user", "content": row["prompt"]}], "gold": row["gold"]}


def answered(row: Row) -> Row:
    return question(row) | {"completion": [{"role": "assistant", "content": row["gold"]}]}


def pair(row: Row) -> Row:
    chosen, rejected = ([{"role": "assistant", "content": row[key]}] for key in ("gold", "wrong"))
    return {"prompt": question(row)["prompt"], "chosen": chosen, "rejected": rejected}


def trials(data: Path) -> Iterator[tuple[str, dict[str, Any], bool, float]]:
    """Yield each trial's task, its recipe, whether it trains an adapter, and its rate."""
    sampled = {"sampling": {"max_tokens": 14}, "rewards": [{"use": last_number}]}
    supervised = {
        "text to SQL": recipe(
            "sft", generated(query, 96, 48), answered, 12, sampling={"max_tokens": 20}, rewards=[{"use": exact}]
        ),
        "short chats": recipe("sft", stored(data / "chat", short_chat, 256, 48), dict, 32),
    }
    others = {
        "addition": recipe("grpo", generated(addition, 80, 64), question, 10, **sampled),
        "smallest or largest": recipe("grpo", generated(extreme, 80, 64), question, 10, **sampled),
        "number pairs": recipe("dpo", generated(extreme, 128, 64), pair, 16),
        "emotion pairs": recipe("dpo", stored(data / "emotion", emotion_pair, 128, 64), pair, 16),
    }
    for task, settings in supervised.items():
        yield from ((task, settings, True, rate) for rate in (1e-5, 1e-4, 3e-4, 5e-4, 1e-3))
        yield from ((task, settings, False, rate) for rate in (1e-5, 5e-5, 2e-4))
    for task, settings in others.items():
        yield from ((task, settings, True, rate) for rate in (1e-5, 1e-4, 2e-4, 5e-4))
        yield task, settings, False, 1e-5


def run(settings: dict[str, Any], has_adapter: bool, rate: float) -> dict[str, Any]:
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        own = {"output_dir": f"{folder}/run", "optimizer": {"learning_rate": rate}}
        history = grouptune.train(settings | own | ({"adapter": {}} if has_adapter else {})).log_history
    before, after = (row for row in history if any(name.startswith("eval_") for name in row))
    return {"before": before, "after": after, "seconds": time.process_time() - began}


def main(data: Path, results: Path) -> None:
    results.touch()
    done = [json.loads(line) for line in results.read_text().splitlines()]
    for task, settings, has_adapter, rate in trials(data):
        trial = {"task": task, "method": settings["method"], "adapter": has_adapter, "rate": rate}
        if not (result := next((each for each in done if trial.items() <= each.items()), None)):
            result = trial | run(settings, has_adapter, rate)
            with results.open("a") as file:
                print(json.dumps(result), file=file)
        names = [name for name in ("eval_reward", "eval_loss", "eval_rewards/accuracies") if name in result["after"]]
        scores = [f"{name} {result['before'][name]:.3f} -> {result['after'][name]:.3f}" for name in names]
        print(*trial.values(), *scores, f"{result['seconds']:.0f} s", sep=" | ", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
