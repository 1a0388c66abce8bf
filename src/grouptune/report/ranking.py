"""Rank runs by their held-out score, in tables that also show the settings in which they differ."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from rich.cells import cell_len

from grouptune.core.errors import InputError
from grouptune.core.state import STATE_FILE
from grouptune.doctor.findings import figure
from grouptune.doctor.log import Metric, RunLog
from grouptune.doctor.readers import read_log
from grouptune.doctor.scores import CLEAR, Score, final_score, held_out_rewards, main_metric
from grouptune.report.comparison import ABSENT, differing, differing_settings, meaning_of_score
from grouptune.report.terminal import one_line
from grouptune.report.wording import end_of

MAX_SETTINGS_BESIDE = 4  # more are listed apart from the results
LONGEST_VALUE = 40  # in the terminal


@dataclass
class RankingRow:
    """One run's line in a table of runs."""

    run: int  # its place among the logs
    label: str
    log: RunLog
    rank: str = ""
    cells: dict[str, str] = field(default_factory=dict)  # by column


@dataclass(frozen=True)
class RankedTable:
    """A table of runs whose scores can be compared, with the best first."""

    title: str
    rows: list[RankingRow]
    notes: list[str]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.rows[0].cells if any(row.cells[name] != ABSENT for row in self.rows)]


@dataclass(frozen=True)
class Ranking:
    """All the tables of a comparison of runs, and the settings in which the runs differ."""

    tables: list[RankedTable]
    notes: list[str]
    settings: dict[str, list[str]]  # with a value for each run, in the order of the logs

    @property
    def rows(self) -> list[RankingRow]:
        return [row for table in self.tables for row in table.rows]

    @property
    def has_settings_beside(self) -> bool:
        return len(self.settings) <= MAX_SETTINGS_BESIDE


def describe_ranking(paths: Sequence[Path]) -> str:
    """Read some runs and return their ranking as text that is safe to print. Unreadable ones are named below it."""
    logs, unreadable = [], []
    for path in paths:
        try:
            logs.append(read_log(path))
        except InputError as error:
            unreadable.append(str(error))
    return ranking_text(rank_runs(logs), unreadable)


def run_labels(logs: Sequence[RunLog]) -> list[str]:
    """Return a short label for each run: its path without the leading folders and the file name that all share."""
    parts = [Path(os.path.abspath(log.path)).parts for log in logs]
    parts = [path[:-1] if path[-1] == STATE_FILE else path for path in parts]
    folders = zip(*(path[:-1] for path in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(path[shared:]) for path in parts]


def rank_runs(logs: Sequence[RunLog]) -> Ranking:
    """Put runs whose held-out scores are comparable into one table each, and rank them there."""
    kept_by = {log.settings.recipe.get("run.keep_best") or "" for log in logs}  # if all agree, it is what matters
    metric = kept_by.pop() if len(kept_by) == 1 else ""
    comparable: list[list[tuple[RankingRow, Score]]] = []
    unscored = []
    for row in map(RankingRow, range(len(logs)), run_labels(logs), logs):
        if not (score := final_score(row.log, metric) or final_score(row.log, main_metric(row.log))):
            row.cells = _training_cells(row.log)
            unscored.append(row)
        elif alike := next((rows for rows in comparable if not _differences([*rows, (row, score)])), None):
            alike.append((row, score))
        else:
            comparable.append([(row, score)])
    tables, notes = [_ranked(rows) for rows in sorted(comparable, key=len, reverse=True)], []
    if unscored:
        tables.append(RankedTable("Not ranked, for lack of a held-out score", unscored, []))
    if len(comparable) > 1:
        differences = ", ".join(_differences([rows[0] for rows in comparable]))
        notes.append(f"Scores in different tables cannot be compared. The runs differ in: {differences}.")
    return Ranking(tables, notes, differing_settings(logs))


def _differences(scored: Sequence[tuple[RankingRow, Score]]) -> list[str]:
    """Name whatever keeps the scores of these runs from being compared, such as "the held-out rows"."""
    keys = differing([meaning_of_score(row.log, score.metric) for row, score in scored])
    return list(dict.fromkeys(key.partition(": ")[0] for key in keys))


def _ranked(scored: Sequence[tuple[RankingRow, Score]]) -> RankedTable:
    scored = sorted(scored, key=lambda pair: -pair[1].merit if math.isfinite(pair[1].merit) else math.inf)
    rows, best, notes = [row for row, _ in scored], scored[0][1], []
    merits = [score.merit for _, score in scored if math.isfinite(score.merit)]
    parts = {name: metric for row in rows for name, metric in held_out_rewards(row.log).items()}
    for row, score in scored:
        row.rank = str(1 + merits.index(score.merit)) if rows[1:] and score.merit in merits else ""
        row.cells = _held_out_cells(row.log, score, parts if len(parts) > 1 else {})
    if len(rows) == 1:
        return RankedTable(f"Held-out {best.name}", rows, [])
    if close := [row.label for row, score in scored[1:] if abs(best.value - score.value) <= score.margin(best)]:
        notes.append(f"Within the noise of the best ({CLEAR} standard errors): {', '.join(close)}.")
    if not all(row.log.settings.digests for row in rows):
        notes.append("Not all of these logs say which rows were held out. The ranks hold only if they were the same.")
    if best.is_loss and "model.name" in differing([row.log.settings.recipe for row in rows]):
        notes.append("The models differ, and losses compare only between models with the same tokenizer.")
    return RankedTable(f"Ranked by held-out {best.name}, {'lowest' if best.is_loss else 'highest'} first", rows, notes)


def _held_out_cells(log: RunLog, score: Score, parts: dict[str, str]) -> dict[str, str]:
    curve = log.as_logged(score.metric)
    others = {name: final_score(log, metric) for name, metric in parts.items() if metric != score.metric}
    return {
        f"held-out {score.name}": str(score),
        "at step": f"{score.step:,}",
        "before training": figure(curve.values[0]) if curve.span[0] == 0 else ABSENT,
        **{name: figure(part.value) if part else ABSENT for name, part in others.items()},
        "steps": _steps(log),
    }


def _training_cells(log: RunLog) -> dict[str, str]:
    cells = {"training reward": ABSENT, "training loss": ABSENT, "steps": _steps(log)}
    for metric in (Metric.REWARD,) if log.kind == "rl" else (Metric.REWARD, Metric.LOSS):
        if curve := log.as_logged(metric):
            value, basis = end_of(curve, -1)
            cells[f"training {metric.value[0]}"] = f"{figure(value)} ({basis})"
    return cells


def _steps(log: RunLog) -> str:
    return f"{log.steps:,}" + (f" of {log.planned_steps:,}" if log.steps < log.planned_steps else "")


def ranking_text(ranking: Ranking, unreadable: Sequence[str]) -> str:
    """Format a ranking as text that is safe to print, followed by the reasons why some paths were unreadable."""
    values = {key: _abridged(texts) for key, texts in ranking.settings.items()}
    beside, paragraphs = values if ranking.has_settings_beside else {}, []
    for table in ranking.tables:
        columns = table.columns
        rows = [["", "run", *columns, *beside]]
        for row in table.rows:
            rows.append([row.rank, row.label, *(row.cells[c] for c in columns), *(v[row.run] for v in beside.values())])
        paragraphs.append([f"{table.title}:", *aligned(rows), *table.notes])
    if values and not beside:
        rows = [["", key, *(own[row.run] for row in ranking.rows)] for key, own in values.items()]
        paragraphs.append(["Settings that differ:", *aligned([["", "", *(row.label for row in ranking.rows)], *rows])])
    paragraphs.append([*ranking.notes, *(f"Not in the table: {reason}" for reason in unreadable)])
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in paragraphs if lines)


def _abridged(texts: Sequence[str]) -> list[str]:
    """Cut long values, such as prompts, to the stretch in which they begin to differ."""
    shared = len(os.path.commonprefix([text for text in texts if text != ABSENT]))  # noqa: RUF071 - not paths
    start = shared - LONGEST_VALUE // 4 if max(map(len, texts)) > LONGEST_VALUE and shared > LONGEST_VALUE // 2 else 0
    end = start + LONGEST_VALUE
    return [text if text == ABSENT else "…" * (start > 0) + text[start:end] + "…" * (len(text) > end) for text in texts]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align cells in columns. Lines are never wrapped or cut to the terminal's width, so that no figure is lost."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return ["  ".join(row).rstrip() for row in padded]
