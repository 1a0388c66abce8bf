"""One saved group of answers as the page shows it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from grouptune.core.samples import prompt_text, shortened
from grouptune.doctor.findings import figure

MAX_ANSWERS = 8  # different ones in a group, evenly spaced from the best to the worst
MAX_MESSAGES = 100
MAX_IMAGES = 4
MAX_BOXES = 100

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
    gold: dict[str, str]  # by column
    answers: list[ShownAnswer]
    left_out: dict[str, int]  # of "answers", "images" and "boxes"
    is_tied: bool
    images: list[str]  # JPEGs in base64
    gold_boxes: list[Rectangle]


def shown_group(saved: dict[str, Any]) -> ShownGroup:
    rewards = [answer["reward"] for answer in saved["answers"] if answer["reward"] is not None]
    is_tied = len(set(rewards)) == 1
    mean = sum(rewards) / max(1, len(rewards))
    alike: dict[tuple[str, float | None], list[dict[str, Any]]] = defaultdict(list)
    for answer in saved["answers"]:
        alike[prompt_text(answer.get("messages") or answer["text"]), answer["reward"]].append(answer)
    answers = [
        ShownAnswer(
            shortened(text),
            _conversation(alike[text, reward][0].get("messages", [])),
            alike[text, reward][0]["stop"],
            len(alike[text, reward]),
            _format_reward(reward),
            _parts(alike[text, reward][0]),
            int(alike[text, reward][0]["length"]),
            alike[text, reward][0]["stop"] == "length",
            "level" if is_tied or reward in (None, mean) else "above" if reward > mean else "below",
            _rectangles(alike[text, reward][0]),
        )
        for text, reward in evenly_spaced(
            sorted(alike, key=lambda key: np.inf if key[1] is None else -key[1]), MAX_ANSWERS
        )
    ]
    images = saved.get("images", [])
    left_out = {
        "answers": len(saved["answers"]) - sum(answer.copies for answer in answers),
        "images": len(images[MAX_IMAGES:]),
        "boxes": sum(len(own.get("boxes", [])[MAX_BOXES:]) for own in (saved, *saved["answers"])),
    }
    return ShownGroup(
        shortened(prompt_text(saved["prompt"])),
        {column: str(text) for column, text in saved.get("gold", {}).items()},
        answers,
        {noun: count for noun, count in left_out.items() if count},
        is_tied and len(rewards) > 1,
        images[:MAX_IMAGES],
        _rectangles(saved),
    )


def _parts(answer: dict[str, Any]) -> dict[str, str]:
    return {name: _format_reward(value) for name, value in (answer["rewards"] | answer.get("parts", {})).items()}


def _conversation(messages: list[dict[str, Any]]) -> list[ShownMessage]:
    shown = [
        ShownMessage(m["role"], shortened(m["content"]), "" if m["reward"] is None else figure(m["reward"]))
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


def evenly_spaced(items: list[Any], most: int) -> list[Any]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
