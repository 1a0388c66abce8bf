"""A selection of a run's saved answers that is small enough for a page, and a note of what it leaves out."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import unquote

from grouptune.core.samples import SHOWN_GROUPS
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.report.groups import ShownGroup, evenly_spaced, shown_group
from grouptune.report.results import kept_step
from grouptune.runs.samples import SAMPLES_FOLDER

MOST_HELD_OUT_SETS = 3
MOST_STEPS = 4  # of training, evenly spaced from the first to the last
MOST_MOVERS = 3  # held-out rows that rose most, and as many that fell most
MOST_BYTES = 32 * 2**20  # read of one evaluation's file
DAMAGED = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class TrainingStep:
    step: int
    groups: list[ShownGroup]
    saved: int  # groups


@dataclass(frozen=True)
class HeldOutRow:
    row: int
    reason: str  # for showing it, if it is not one of the first
    sides: list[ShownGroup]  # one for each step of the comparison


@dataclass(frozen=True)
class Comparison:
    """The same held-out rows in the first evaluation and for the model that the run ends with."""

    kind: str
    steps: list[int]  # two, or one after a single evaluation
    rows: list[HeldOutRow]
    count: int  # of the rows that were read
    is_whole: bool  # those are all that were saved
    moves: Mapping[str, int]  # how many rows score "higher", "lower" and "the same"


@dataclass(frozen=True)
class Answers:
    held_out: list[Comparison] = field(default_factory=list)
    training: list[TrainingStep] = field(default_factory=list)  # newest first
    training_steps: int = 0  # that were saved
    left_out: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.held_out or self.training or self.left_out)


def sampled_answers(log: RunLog) -> Answers:
    files: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in (log.folder / SAMPLES_FOLDER).glob("*.jsonl") if log.folder else ():
        # The log may be that of a checkpoint, beyond which the run has gone on.
        if (match := re.fullmatch(r"(.+)-(\d+)", file.stem)) and int(match[2]) <= log.steps:
            files[unquote(match[1])][int(match[2])] = file
    by_step, kinds = files.pop("train", {}), sorted(files)
    held_out, training = [], []
    left_out = [f"The answers of {kind} are not shown." for kind in kinds[MOST_HELD_OUT_SETS:]]
    for kind in kinds[:MOST_HELD_OUT_SETS]:
        own, kept = files[kind], kept_step(log)
        chosen = {step: own[step] for step in (min(own), kept if kept is not None and kept in own else max(own))}
        try:
            held_out.append(_comparison(kind, tuple((step, f, f.stat().st_mtime_ns) for step, f in chosen.items())))
        except DAMAGED:
            left_out.append(f"{' or '.join(file.name for file in chosen.values())} cannot be read.")
    for step in evenly_spaced(sorted(by_step, reverse=True), MOST_STEPS):
        try:
            training.append(_training_step(step, by_step[step]))
        except DAMAGED:
            left_out.append(f"{by_step[step].name} cannot be read.")
    return Answers(held_out, training, len(by_step), left_out)


def _training_step(step: int, file: Path) -> TrainingStep:
    with file.open("rb") as lines:
        groups = [shown_group(json.loads(line)) for line in islice(lines, SHOWN_GROUPS)]
        return TrainingStep(step, groups, len(groups) + sum(1 for _ in lines))


@lru_cache(MOST_HELD_OUT_SETS)  # a training run writes its report many times between two evaluations
def _comparison(kind: str, files: Sequence[tuple[int, Path, int]]) -> Comparison:
    """`files` has the step, the path and the time of last change of one evaluation or of two."""
    sides, is_whole = [], True
    for _, file, _ in files:
        with file.open("rb") as lines:
            sides.append({int(group["row"]): group for group in map(json.loads, lines.readlines(MOST_BYTES))})
            is_whole &= not lines.read(1)
    before, after = sides[0], sides[-1]
    rows = [row for row in after if row in before]
    scores = {row: (_score(before[row]), _score(after[row])) for row in rows if len(sides) > 1}
    gains = {row: last - first for row, (first, last) in scores.items() if first is not None and last is not None}
    reasons = dict.fromkeys(rows[:SHOWN_GROUPS], "")
    if not any(after[row].get("images") for row in reasons):  # only the first rows keep their pictures
        rest = sorted((row for row in gains if row not in reasons), key=lambda row: -abs(gains[row]))
        reasons |= dict.fromkeys([row for row in rest if gains[row] > 0][:MOST_MOVERS], "among the largest gains")
        reasons |= dict.fromkeys([row for row in rest if gains[row] < 0][:MOST_MOVERS], "among the largest losses")
    shown = [HeldOutRow(row, reason, [shown_group(side[row]) for side in sides]) for row, reason in reasons.items()]
    moves = Counter("higher" if gain > 0 else "lower" if gain < 0 else "the same" for gain in gains.values())
    return Comparison(kind, [step for step, _, _ in files], shown, len(rows), is_whole, moves)


def _score(group: Mapping[str, Any]) -> float | None:
    rewards = [answer["reward"] for answer in group["answers"] if answer["reward"] is not None]
    return fmean(rewards) if rewards else None
