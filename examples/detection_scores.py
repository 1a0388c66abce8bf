"""Score the detection recipes on the test photographs, with plain transformers and none of grouptune's code.

Run examples/detection.py first. docs/guide/examples.md gives the results.
"""

import json
import random
import re
import statistics
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data" / "detection"
RECIPE = tomllib.loads((ROOT / "examples" / "detection.toml").read_text())
BATCH = 19

Row = dict[str, Any]


def answers(run: Path, rows: list[Row], pictures: list[str]) -> list[str]:
    """The greedy answer to each row's question, when the model is shown the picture beside it."""
    processor = AutoProcessor.from_pretrained(run, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(run, dtype="float32")
    texts = []
    for start in range(0, len(rows), BATCH):
        questions = [RECIPE["data"]["prompt"].format(**row) for row in rows[start : start + BATCH]]
        chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]}] for q in questions]
        inputs = processor(
            text=processor.apply_chat_template(chats, add_generation_prompt=True),
            images=[[Image.open(DATA / name).convert("RGB")] for name in pictures[start : start + BATCH]],
            padding=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=RECIPE["sampling"]["max_tokens"])
        texts += processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return texts


def iou(answer: str, row: Row) -> float:
    numbers = re.findall(r"\d+", answer)
    if len(numbers) != 4:
        return 0.0
    sides = [row["width"], row["height"]] * 2
    box = [int(number) * side / RECIPE["images"]["grid"] for number, side in zip(numbers, sides, strict=True)]
    gold = row["bbox"]
    shared = area([*map(max, box[:2], gold[:2]), *map(min, box[2:], gold[2:])])
    return shared / (area(box) + area(gold) - shared)


def area(box: list[float]) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def report(name: str, values: list[float], rows: list[Row]) -> None:
    """Print the mean with its standard error, and the mean of each source of photographs."""
    by_source = defaultdict(list)
    for value, row in zip(values, rows, strict=True):
        by_source[row["source"]].append(value)
    parts = ", ".join(f"{source} {statistics.mean(own):.3f}" for source, own in sorted(by_source.items()))
    error = statistics.stdev(values) / len(values) ** 0.5
    print(f"{name}: {statistics.mean(values):.3f} ± {error:.3f} ({parts})", flush=True)


def score(name: str, run: str, rows: list[Row], pictures: list[str]) -> list[float]:
    texts = answers(ROOT / "runs" / run / "final", rows, pictures)
    scores = [iou(text, row) for text, row in zip(texts, rows, strict=True)]
    report(name, scores, rows)
    return scores


def main() -> None:
    rows = [json.loads(line) for line in (DATA / "test.jsonl").read_text().splitlines()]
    random.Random(0).shuffle(rows)
    own = [row["image"] for row in rows]
    before = score("IoU after SFT", "detection-sft", rows, own)
    after = score("IoU after GRPO", "detection", rows, own)
    report("Gain, row by row", [new - old for old, new in zip(before, after, strict=True)], rows)
    score("IoU after GRPO, with shuffled pictures", "detection", rows, own[1:] + own[:1])


if __name__ == "__main__":
    main()
