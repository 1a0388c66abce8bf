"""A selection of a run's saved answers that is small enough for a page."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from grouptune.doctor.findings import figure
from grouptune.runlog.samples import SAMPLES_FOLDER, SHOWN_GROUPS, prompt_text

MAX_KINDS = 3
MAX_STEPS = 4  # of each kind, evenly spaced from the first to the last
MAX_ANSWERS = 8  # different ones in a group, evenly spaced from the best to the worst
MAX_CHARACTERS = 1200
MAX_MESSAGES = 100
MAX_IMAGES = 4
MAX_BOXES = 50

Rectangle = tuple[float, float, float, float]  # left, top, width and height, in percent of the image


@dataclass(frozen=True)
class ShownMessage:
    role: str
    text: str
    reward: str


@dataclass(frozen=True)
class ShownAnswer:
    text: str
    messages: list[ShownMessage]
    stop: str
    copies: int
    reward: str
    parts: dict[str, str]
    length: int
    is_cut_off: bool
    standing: str  # beside the group's mean: "above", "below" or "level"
    boxes: list[Rectangle]


@dataclass(frozen=True)
class ShownGroup:
    prompt: str
    answers: list[ShownAnswer]
    left_out: int
    is_tied: bool
    images: list[str]  # JPEGs in base64
    gold: list[Rectangle]


@dataclass(frozen=True)
class ShownStep:
    kind: str
    step: int
    groups: list[ShownGroup]


def sampled_answers(run: Path) -> list[ShownStep]:
    """The saved answers to show, by step: training first, and newest first. Unreadable files are skipped."""
    files: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in (run / SAMPLES_FOLDER).glob("*.jsonl"):
        if match := re.fullmatch(r"(.+)-(\d+)", file.stem):
            files[unquote(match[1])][int(match[2])] = file
    return [
        ShownStep(kind, step, groups)
        for kind in sorted(files, key=lambda kind: (kind != "train", kind))[:MAX_KINDS]
        for step in _evenly_spaced(sorted(files[kind], reverse=True), MAX_STEPS)
        if (groups := _read(files[kind][step]))
    ]


def _read(file: Path) -> list[ShownGroup]:
    try:
        with file.open("rb") as lines:
            return [_group(json.loads(line)) for line in islice(lines, SHOWN_GROUPS)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return []


def _group(saved: dict[str, Any]) -> ShownGroup:
    rewards = [answer["reward"] for answer in saved["answers"] if answer["reward"] is not None]
    is_tied = len(set(rewards)) == 1
    mean = sum(rewards) / max(1, len(rewards))
    alike: dict[tuple[str, float | None], list[dict[str, Any]]] = defaultdict(list)
    for answer in saved["answers"]:
        alike[prompt_text(answer.get("messages") or answer["text"]), answer["reward"]].append(answer)
    answers = [
        ShownAnswer(
            _shortened(text),
            _conversation(alike[text, reward][0].get("messages", [])),
            alike[text, reward][0]["stop"],
            len(alike[text, reward]),
            _format_reward(reward),
            _parts(alike[text, reward][0]),
            alike[text, reward][0]["length"],
            alike[text, reward][0]["stop"] == "length",
            "level" if is_tied or reward in (None, mean) else "above" if reward > mean else "below",
            _rectangles(alike[text, reward][0]),
        )
        for text, reward in _evenly_spaced(
            sorted(alike, key=lambda key: np.inf if key[1] is None else -key[1]), MAX_ANSWERS
        )
    ]
    left_out = len(saved["answers"]) - sum(answer.copies for answer in answers)
    prompt, images = _shortened(prompt_text(saved["prompt"])), saved.get("images", [])[:MAX_IMAGES]
    return ShownGroup(prompt, answers, left_out, is_tied and len(rewards) > 1, images, _rectangles(saved))


def _parts(answer: dict[str, Any]) -> dict[str, str]:
    return {name: _format_reward(value) for name, value in (answer["rewards"] | answer.get("parts", {})).items()}


def _conversation(messages: list[dict[str, Any]]) -> list[ShownMessage]:
    shown = [
        ShownMessage(m["role"], _shortened(m["content"]), "" if m["reward"] is None else figure(m["reward"]))
        for m in messages
    ]
    if (extra := len(shown) - MAX_MESSAGES) > 0:
        shown[MAX_MESSAGES // 2 : -MAX_MESSAGES // 2] = [ShownMessage("", f"[… {extra:,} messages …]", "")]
    return shown


def _rectangles(saved: dict[str, Any]) -> list[Rectangle]:
    boxes = np.array(saved.get("boxes", [])[:MAX_BOXES], dtype=float).reshape(-1, 4).clip(0, 1) * 100
    return [
        (x1, y1, round(x2 - x1, 2), round(y2 - y1, 2))
        for x1, y1, x2, y2 in boxes.round(2).tolist()
        if x2 > x1 and y2 > y1
    ]


def _format_reward(reward: float | None) -> str:
    return "unscored" if reward is None else figure(reward)


def _shortened(text: str) -> str:
    """Cut the middle out of a long text. The end stays, because it holds the question or the final answer."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"


def _evenly_spaced(items: list[Any], most: int) -> list[Any]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
