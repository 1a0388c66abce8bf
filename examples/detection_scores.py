"""Score the detection recipes on the test rows, and again with the images shuffled among them.

Run `grouptune train recipes/detection-sft.toml recipes/detection.toml` first. docs/examples.md gives the results.
"""

import json
import random
import tempfile
from pathlib import Path

from PIL import Image

import grouptune

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data" / "detection"


def with_other_images(rows: list[dict], folder: Path) -> Path:
    """Each row keeps its label and its box, in the same place on another row's picture."""
    rows = random.Random(0).sample(rows, len(rows))
    lines = []
    for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
        path = DATA / other["image"]
        with Image.open(path) as photo:
            scales = [photo.width / row["width"], photo.height / row["height"]] * 2
        box = [value * scale for value, scale in zip(row["bbox"], scales, strict=True)]
        lines.append(json.dumps({"image": str(path), "label": row["label"], "bbox": box}))
    (folder / "shuffled.jsonl").write_text("\n".join(lines))
    return folder / "shuffled.jsonl"


def main() -> None:
    test = DATA / "test.jsonl"
    with tempfile.TemporaryDirectory() as folder:
        shuffled = with_other_images([json.loads(line) for line in test.read_text().splitlines()], Path(folder))
        for name, model, rows in (
            ("Before training", "HuggingFaceTB/SmolVLM-256M-Instruct", test),
            ("After SFT", "../runs/detection-sft", test),
            ("After GRPO", "../runs/detection", test),
            ("After GRPO, with shuffled images", "../runs/detection", shuffled),
        ):
            scores = grouptune.evaluate(ROOT / "recipes" / "detection.toml", f"model.name={model}", f"data.eval={rows}")
            print(f"{name}: mean IoU {scores['eval_reward']:.3f} ± {scores['eval_reward_stderr']:.3f}", flush=True)


if __name__ == "__main__":
    main()
