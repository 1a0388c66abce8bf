"""Select a few of a run's saved answers, and prepare them as plain values for assets/answers.html."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import unquote

import numpy as np

from grouptune.core.samples import SHOWN_GROUPS, prompt_text, shortened
from grouptune.core.tasks import SOLE_TASK, by_task
from grouptune.doctor.findings import figure
from grouptune.doctor.log import RunLog
from grouptune.doctor.scores import kept_step
from grouptune.runs.samples import SAMPLES_FOLDER

MAX_HELD_OUT_SETS = 3
MAX_STEPS = 4  # of training, evenly spaced from the first to the last
MAX_MOVERS = 3  # held-out rows that rose most, and as many that fell most
MAX_ANSWERS = 8  # different ones in a group, evenly spaced from the best to the worst
MAX_MESSAGES, MAX_IMAGES, MAX_BOXES = 100, 4, 100
MAX_LATER_IMAGES = 8  # in one conversation
OPEN_CHARACTERS, OPEN_LINES = 200, 4  # at each end of a long prompt
MAX_BYTES = 32 * 2**20  # read of one evaluation's file
DAMAGED = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

Json = dict[str, Any]


def sampled_answers(log: RunLog) -> Json | None:
    """Return the held-out and training answers to show, with notes on files left out, or None if there are none."""
    files: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in (log.folder / SAMPLES_FOLDER).glob("*.jsonl") if log.folder else ():
        # The log may be that of a checkpoint, beyond which the run has gone on.
        if (match := re.fullmatch(r"(.+)-(\d+)", file.stem)) and int(match[2]) <= log.steps:
            files[unquote(match[1])][int(match[2])] = file
    by_step, kinds = files.pop("train", {}), sorted(files)
    held_out, training = [], []
    left_out = [f"The answers of {kind} are not shown." for kind in kinds[MAX_HELD_OUT_SETS:]]
    for kind in kinds[:MAX_HELD_OUT_SETS]:
        own, kept = files[kind], kept_step(log)
        chosen = {step: own[step] for step in (min(own), kept if kept is not None and kept in own else max(own))}
        try:
            stamped = tuple((step, file, file.stat().st_mtime_ns) for step, file in chosen.items())
            held_out += _evaluations(kind, stamped, max(1, len(log.tasks)))
        except DAMAGED:
            left_out.append(f"{' or '.join(file.name for file in chosen.values())} cannot be read.")
    for step in _evenly_spaced(sorted(by_step, reverse=True), MAX_STEPS):
        try:
            training.append(_training_step(step, by_step[step]))
        except DAMAGED:
            left_out.append(f"{by_step[step].name} cannot be read.")
    shown = {"held_out": held_out, "training": training, "training_steps": len(by_step), "left_out": left_out}
    return shown if kinds or by_step else None


def _training_step(step: int, file: Path) -> Json:
    with file.open("rb") as lines:
        groups = [shown_group(json.loads(line)) for line in islice(lines, SHOWN_GROUPS)]
        return {"step": step, "groups": groups, "saved": len(groups) + sum(1 for _ in lines)}


@lru_cache(MAX_HELD_OUT_SETS)  # a training run writes its report many times between two evaluations
def _evaluations(kind: str, files: Sequence[tuple[int, Path, int]], tasks: int) -> list[Json]:
    """Read one or two evaluations, given each one's step, file and mtime, and compare them task by task."""
    sides, is_whole = [], True
    for _, file, _ in files:
        with file.open("rb") as lines:
            groups = map(json.loads, lines.readlines(MAX_BYTES * min(tasks, MAX_HELD_OUT_SETS)))
            sides.append(by_task((str(group.get("task", SOLE_TASK)), group) for group in groups))
            is_whole &= not lines.read(1)
    shared = {"steps": [step for step, _, _ in files], "is_whole": is_whole}
    return [
        _side_by_side([{int(group["row"]): group for group in side.get(task, ())} for side in sides])
        | shared
        | {"kind": f"task {task}" if task else kind}
        for task in sides[-1] or [SOLE_TASK]
    ]


def _side_by_side(sides: Sequence[dict[int, Json]]) -> Json:
    """Put the same held-out rows of one or two evaluations side by side."""
    before, after = sides[0], sides[-1]
    rows = [row for row in after if row in before]
    scores = {row: (_rewards(before[row]), _rewards(after[row])) for row in rows if len(sides) > 1}
    gains = {row: fmean(last) - fmean(first) for row, (first, last) in scores.items() if first and last}
    reasons = dict.fromkeys(rows[:SHOWN_GROUPS], "")
    if not any(after[row].get("images") for row in reasons):  # only the first rows keep their pictures
        rest = sorted((row for row in gains if row not in reasons), key=lambda row: -abs(gains[row]))
        reasons |= dict.fromkeys([row for row in rest if gains[row] > 0][:MAX_MOVERS], "among the largest gains")
        reasons |= dict.fromkeys([row for row in rest if gains[row] < 0][:MAX_MOVERS], "among the largest losses")
    return {
        "rows": [(row, reason, [shown_group(side[row]) for side in sides]) for row, reason in reasons.items()],
        "count": len(rows),
        "moves": Counter("higher" if gain > 0 else "lower" if gain < 0 else "the same" for gain in gains.values()),
    }


def _rewards(group: Json) -> list[float]:
    return [answer["reward"] for answer in group["answers"] if answer["reward"] is not None]


def shown_group(saved: Json) -> Json:
    """Prepare one prompt and its answers for the page, with the best answer first and equal answers merged."""
    rewards, pictures = _rewards(saved), saved.get("images", [])
    messages = (message for answer in saved["answers"] for message in answer.get("messages", []))
    images = pictures[: min((place for m in messages for place in m.get("images", [])), default=None)]  # the prompt's
    alike: dict[tuple[str, float | None], list[Json]] = defaultdict(list)
    for answer in saved["answers"]:
        alike[prompt_text(answer.get("messages") or answer["text"]), answer["reward"]].append(answer)
    keys = _evenly_spaced(sorted(alike, key=lambda key: np.inf if key[1] is None else -key[1]), MAX_ANSWERS)
    left_out = {
        "answers": len(saved["answers"]) - sum(len(alike[key]) for key in keys),
        "images": len(images[MAX_IMAGES:]),
        "boxes": sum(len(own.get("boxes", [])[MAX_BOXES:]) for own in (saved, *saved["answers"])),
    }
    return {
        "task": str(saved.get("task", SOLE_TASK)),
        "prompt": _folded(shortened(prompt_text(saved["prompt"]))),
        "gold": {column: str(text) for column, text in saved.get("gold", {}).items()},
        "answers": [_answer(alike[key][0], rewards, pictures) | {"copies": len(alike[key])} for key in keys],
        "left_out": {noun: count for noun, count in left_out.items() if count},
        "is_tied": len(rewards) > 1 and len(set(rewards)) == 1,
        "images": images[:MAX_IMAGES],
        "gold_boxes": _rectangles(saved),
    }


def _folded(prompt: str) -> tuple[str, str, str]:
    """Split a prompt into its start, a middle to fold away and its end. A short prompt is all start."""
    start = "\n".join(prompt[:OPEN_CHARACTERS].split("\n")[:OPEN_LINES])
    end = "\n".join(prompt[-OPEN_CHARACTERS:].split("\n")[-OPEN_LINES:])
    middle = prompt[len(start) : len(prompt) - len(end)]
    is_long = len(middle) > OPEN_CHARACTERS or middle.count("\n") > OPEN_LINES
    return (start, middle, end) if is_long else (prompt, "", "")


def _answer(saved: Json, group_rewards: list[float], pictures: list[str]) -> Json:
    reward, parts = saved["reward"], saved["rewards"] | saved.get("parts", {})
    lead = reward - sum(group_rewards) / len(group_rewards) if reward is not None and np.ptp(group_rewards) else 0
    messages, room = [], MAX_LATER_IMAGES
    for message in saved.get("messages", []):
        images = [pictures[place] for place in message.get("images", []) if place < len(pictures)][:room]
        messages.append((message["role"], shortened(message["content"]), _score(message["reward"], ""), images))
        room -= len(images)
    if (extra := len(messages) - MAX_MESSAGES) > 0:
        messages[MAX_MESSAGES // 2 : -MAX_MESSAGES // 2] = [("", f"[… {extra:,} messages …]", "", [])]
    return {
        "text": "" if messages else shortened(prompt_text(saved["text"])),
        "messages": messages,
        "stop": saved["stop"],
        "reward": _score(reward),
        "parts": [(name, _score(value)) for name, value in parts.items()],
        "length": int(saved["length"]),
        "standing": "above" if lead > 0 else "below" if lead < 0 else "level",
        "boxes": _rectangles(saved),
    }


def _rectangles(saved: Json) -> list[tuple[float, float, float, float]]:
    """Return the left, top, width and height of each valid box of a group or answer, in percent of the image."""
    boxes = np.array(saved.get("boxes", [])[:MAX_BOXES], dtype=float).reshape(-1, 4).clip(0, 1) * 100
    valid = [(x1, y1, x2, y2) for x1, y1, x2, y2 in boxes.round(2).tolist() if x2 > x1 and y2 > y1]
    return [(x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)) for x1, y1, x2, y2 in valid]


def _score(reward: float | None, missing: str = "unscored") -> str:
    return missing if reward is None else figure(reward)


def _evenly_spaced(items: list[Any], most: int) -> list[Any]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
