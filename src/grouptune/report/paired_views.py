"""Show the comparison of two models as text, as JSON values and as a page."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from grouptune.core.files import to_json
from grouptune.doctor.findings import figure
from grouptune.doctor.scores import short_name
from grouptune.report.answers import shown_group
from grouptune.report.page import write_page
from grouptune.report.paired import CONFIDENCE, MAIN_METRICS, Comparison, Difference, PairedRow
from grouptune.report.ranking import aligned
from grouptune.report.terminal import one_line
from grouptune.report.wording import count
from grouptune.runs.samples import as_saved

MAX_VALUES = 50  # of one column, in the terminal and on the page
MAX_ROWS_SHOWN = 10  # that gained most, and as many that lost most
COLUMNS = ("A", "B", "B - A", f"{CONFIDENCE:.0%} interval", "rows", "higher", "lower")
NAMES = {"completions/mean_length": "tokens", "loss_per_row": "loss per row"}


class DifferenceTable(NamedTuple):
    """A titled table with a labelled difference in each line."""

    title: str
    lines: list[tuple[str, Difference]]
    note: str = ""


def as_dict(comparison: Comparison) -> dict[str, Any]:
    """Return all the differences as plain values, under the metrics' names."""

    def by_metric(differences: Sequence[Difference]) -> dict[str, Any]:
        fields = [asdict(own) | {"interval": list(own.interval), "is_clear": own.is_clear} for own in differences]
        return {str(own.pop("metric")): own for own in fields}

    return {
        "a": comparison.names[0],
        "b": comparison.names[1],
        "metric": comparison.overall[0].metric,
        "overall": by_metric(comparison.overall),
        "tasks": {task: by_metric(own) for task, own in comparison.tasks.items()},
        "by": {name: {value: by_metric(own[value]) for value in own} for name, own in comparison.columns.items()},
        "notes": _notes(comparison),
    }


def describe_comparison(comparison: Comparison) -> str:
    """Format the verdict and the tables as text that is safe to print."""
    paragraphs = [[f"A: {comparison.names[0]}", f"B: {comparison.names[1]}"], [_verdict(comparison)[0]]]
    for table in _tables(comparison):
        lines = aligned([[table.title, *COLUMNS], *([label, *_cells(own)] for label, own in table.lines)])
        paragraphs.append([*lines, *filter(None, [table.note])])
    paragraphs.append(_notes(comparison))
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in paragraphs if lines)


def write_comparison(comparison: Comparison, changed: Sequence[Sequence[PairedRow]], file: Path) -> None:
    """Write a page with the tables, and the rows that gained and lost most with both models' answers."""
    metric, (headline, tone) = comparison.overall[0].metric, _verdict(comparison)
    context = {
        "names": comparison.names,
        "headline": headline,
        "tone": tone,
        "notes": _notes(comparison),
        "columns": COLUMNS,
        "tables": _tables(comparison),
        "cells": _cells,
        "changed": [[_shown_row(row, metric) for row in rows] for rows in changed],
    }
    write_page("paired.html", context, file)


def _name(metric: str) -> str:
    return NAMES.get(metric) or short_name(metric)


def _verdict(comparison: Comparison) -> tuple[str, str]:
    """Return the sentence that sums a comparison up, and the tone that colours it."""
    main = comparison.overall[0]
    change = f"{_name(main.metric)} goes from {figure(main.a)} to {figure(main.b)} on {count(main.rows, 'row')}"
    if not main.higher + main.lower:
        return f"No difference: {_name(main.metric)} is the same on each of {count(main.rows, 'row')}", "info"
    if not main.is_clear:
        return f"No clear difference: {change}", "info"
    return (f"B is better: {change}", "healthy") if main.is_gain else (f"B is worse: {change}", "warning")


def _notes(comparison: Comparison) -> list[str]:
    main, notes = comparison.overall[0], list(comparison.notes)
    if left_out := len(comparison.rows) - main.rows:
        notes.append(
            f"Left out for lack of a score: {count(left_out, 'row')}, of which only A scored {main.only_a:,} and only "
            f"B {main.only_b:,}. If a model fails on its hardest rows, this flatters it."
        )
    return notes


def _tables(comparison: Comparison) -> Iterator[DifferenceTable]:
    tasks = {"all tasks" if comparison.tasks else "": comparison.overall}
    for title, differences in (tasks | {f"task {task}": own for task, own in comparison.tasks.items()}).items():
        yield DifferenceTable(title, [(_name(own.metric), own) for own in differences])
    metric = comparison.overall[0].metric
    for column, groups in comparison.columns.items():
        lines = [(value, own) for value, differences in groups.items() for own in differences if own.metric == metric]
        note = f"Rarer values, which only --json gives: {len(lines) - MAX_VALUES:,}." * (len(lines) > MAX_VALUES)
        yield DifferenceTable(f"{_name(metric)} by {column}", lines[:MAX_VALUES], note)


def _cells(own: Difference) -> list[str]:
    interval = " to ".join(map(_signed, own.interval)) if math.isfinite(own.interval[0]) else "-"
    counts = (f"{number:,}" for number in (own.rows, own.higher, own.lower))
    return [figure(own.a), figure(own.b), _signed(own.difference), interval, *counts]


def _signed(value: float) -> str:
    return "+" * (value > 0) + figure(value)


def _shown_row(row: PairedRow, metric: str) -> dict[str, Any]:
    metrics = [metric, *(name for name in row.scores[0] if name != metric and name in MAIN_METRICS)]
    return {
        "title": " · ".join(filter(None, [row.task, row.place, *(f"{k}: {v}" for k, v in row.labels.items())])),
        "cells": row.cells,
        "scores": [[(_name(name), figure(row.means(name)[side])) for name in metrics] for side in (0, 1)],
        "groups": [shown_group(json.loads(to_json(as_saved(group)))) for group in row.groups],
    }
