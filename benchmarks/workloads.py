"""The work that both trainers are timed on."""

import json
import os
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE = 8
LEARNING_RATE = 1e-6
SFT_LENGTH = 512
AGENT_TURNS = 4
OBSERVATION_WORDS = 40  # each of the filler's words is one token
SYSTEM = (
    "Read the comment and decide which emotion it shows: anger, disgust, fear, joy, neutral, sadness or "
    "surprise. First explain your reasoning, then give the emotion between <answer> and </answer>."
)
FILLER = (
    "the river town market winter people built after before small old road school music because they found "
    "several years later between north garden family history water through during many which were about"
)

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    max_tokens: int  # 0 for SFT
    beta: float
    trl_micro_batch: int  # docs/benchmarks.md says how it was chosen
    generated_characters: int  # length of a prompt when there is no data folder
    model: str = MODEL


WORKLOADS = {
    "short": Workload(4, 64, 0.04, trl_micro_batch=8, generated_characters=70),
    "context": Workload(2, 16, 0.04, trl_micro_batch=2, generated_characters=1700),
    "long": Workload(2, 256, 0.0, trl_micro_batch=4, generated_characters=240),
    "vision": Workload(2, 24, 0.04, trl_micro_batch=2, generated_characters=0, model=VISION_MODEL),
    "agent": Workload(2, 12, 0.04, trl_micro_batch=2, generated_characters=2950),
    "sft": Workload(16, 0, 0.0, trl_micro_batch=2, generated_characters=400),
}


def random_reward(completions: list[object], **_: object) -> list[float]:
    """No group ties, so neither trainer may skip any work."""
    return [random.random() for _ in completions]


class Agent:
    """Every episode gets other observations, so only the brief can be shared."""

    def reset(self, seed: int, row: dict[str, Any]) -> Chat:
        return row["prompt"]

    def step(self, text: str) -> tuple[str, float, bool]:
        return " ".join(random.choices(FILLER.split(), k=OBSERVATION_WORDS)), random.random(), False


def rows(name: str, steps: int) -> list[dict[str, Any]]:
    """The rows of `steps` steps, in the order in which both trainers take them."""
    workload = WORKLOADS[name]
    count = steps * workload.prompts_per_step
    folder = os.environ.get("GROUPTUNE_TEST_DATA")
    if name == "vision":
        return [
            {"prompt": [{"role": "user", "content": f"Find the {label}. Reply with its box."}], "image": photo}
            for label, photo in _photos(folder, count)
        ]
    if name == "sft" and folder:
        return _read(Path(folder) / "chat")[:count]
    if name == "sft":  # real chats differ widely in length
        sizes = [round(workload.generated_characters * random.Random(n).uniform(0.1, 1.9)) for n in range(count)]
        roles = list(enumerate(["user", "assistant"]))
        return [
            {"messages": [{"role": role, "content": _generated_text(2 * n + turn, size)} for turn, role in roles]}
            for n, size in enumerate(sizes)
        ]
    if folder and name != "agent":
        texts = _real_texts(name, Path(folder))[:count]
    else:
        texts = [_generated_text(seed, workload.generated_characters) for seed in range(count)]
    system = [{"role": "system", "content": SYSTEM}] if name == "short" else []
    return [{"prompt": [*system, {"role": "user", "content": text}]} for text in texts]


def lengths(history: list[dict[str, float]], workload: Workload) -> list[float]:
    """Each step's mean tokens in an answer or, for SFT, in a row."""
    if workload.max_tokens:
        return [row["completions/mean_length"] for row in history]
    totals = [0, *(row["num_tokens"] for row in history)]
    return [(after - before) / workload.prompts_per_step for before, after in pairwise(totals)]


def _read(folder: Path) -> list[dict[str, Any]]:
    with (folder / "train.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _photos(folder: str | None, count: int) -> list[tuple[str, Image.Image]]:
    if not folder:
        return [
            ("cat", Image.frombytes("RGB", (384, 288), random.Random(n).randbytes(384 * 288 * 3))) for n in range(count)
        ]
    root = Path(folder) / "detection"
    return [(row["label"], Image.open(root / row["image"])) for row in _read(root)[:count]]


def _real_texts(name: str, folder: Path) -> list[str]:
    records = _read(folder / {"short": "emotion", "context": "chat", "long": "gsm8k"}[name])
    if name == "context":
        questions = (row["messages"][0]["content"] for row in records)
        return [question for question in questions if 1400 <= len(question) <= 1700]
    return [row["text" if name == "short" else "question"] for row in records]


def _generated_text(seed: int, characters: int) -> str:
    words = random.Random(seed).choices(FILLER.split(), k=characters)
    return ("Write a story with these words: " + " ".join(words))[:characters]
