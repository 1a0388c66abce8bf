"""Read the console of TRL or the transformers Trainer, or the copy of it that W&B keeps in output.log."""

import re
from collections import Counter
from contextlib import suppress

from grouptune.doctor.readers.console_steps import FRESH_BAR, Printed, numbered
from grouptune.doctor.readers.printed import printed_dicts
from grouptune.doctor.readers.rows import Row, Runs, is_training

FILES = ("output.log", "files/output.log")
OTHER_RANK = re.compile(r"\[(?:rank|default)[1-9]\d*\][^\r\n]*")
SUMMARY = "train_runtime"


def parse(text: str) -> Runs:
    """Return the runs that a console shows, which are several if training began anew after a run had finished."""
    text = OTHER_RANK.sub("", text)
    printed = [Printed(at, row) for at, items in printed_dicts(text) if _is_logged(row := _numbers(items))]
    if any("epoch" in row for _, row in printed):  # then the others come from a reward function, say
        printed = [item for item in printed if "epoch" in item.row or _has_runtime(item.row)]
    runs, start = {}, 0
    parts = _split_into_runs(_without_copies(printed))
    for number, rows in enumerate(parts, 1):
        end = len(text) if number == len(parts) else parts[number][0].position
        if number < len(parts) and (bar := FRESH_BAR.search(text, rows[-1].position, end)):
            end = bar.start()
        runs[f"run-{number}"] = numbered(rows, text, start, end)
        start = end
    return runs


def _numbers(items: Row) -> Row:
    row = {}
    for name, value in items.items():
        with suppress(TypeError, ValueError, OverflowError):
            row[name] = float("nan" if value is None and "epoch" in items else value)  # None is also in configs
    return row


def _is_logged(row: Row) -> bool:
    return is_training(row) or _has_runtime(row) or "eval_loss" in row or "eval_reward" in row


def _has_runtime(row: Row) -> bool:
    return any(name.endswith("_runtime") for name in row)


def _without_copies(printed: list[Printed]) -> list[Printed]:
    """Keep one copy of each row, if nearly all were printed equally often, as they are by several machines."""
    texts = [repr(row) for _, row in printed]
    copies = Counter(Counter(texts).values())
    if copies.total() < 2 or copies[1] > 0.2 * copies.total() or max(copies.values()) < 0.8 * copies.total():
        return printed
    return sorted(dict(zip(reversed(texts), reversed(printed), strict=True)).values())


def _split_into_runs(printed: list[Printed]) -> list[list[Printed]]:
    """Split the rows where training goes back to an earlier epoch after a closing summary."""
    runs: list[list[Printed]] = []
    ended_at = None
    for item in printed:
        if not runs or (is_training(item.row) and ended_at is not None and item.row.get("epoch", 0) <= ended_at):
            runs.append([])
        runs[-1].append(item)
        if is_training(item.row) or SUMMARY in item.row:
            ended_at = item.row.get("epoch", 0) if SUMMARY in item.row else None
    return runs
