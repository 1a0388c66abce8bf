"""The table of runs: ranked by held-out score, with the settings in which they differ."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from grouptune.core.errors import InputError
from grouptune.core.state import STATE_FILE
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.trainer_state import RunLog, read_log
from grouptune.report import results
from grouptune.report.recipes import ABSENT, SavedRecipe, differing, differing_settings, saved_recipe
from grouptune.report.results import HeldOut
from grouptune.report.wording import one_line

MOST_SETTINGS_BESIDE = 4  # more are listed apart from the results
LONGEST_VALUE = 40  # in the terminal

# How answers are obtained and judged in time, and not what counts as a good one.
OPERATIONAL = {"name", "timeout", "max_outage", "threads", "max_turns", "max_tokens", "headers", "concurrency"}
LOSS_KEYS = ("method", "data.completion", "data.text_column", "data.train_on", "preference.", "distillation.")


@dataclass(frozen=True)
class Row:
    run: int  # its place among the logs
    label: str
    rank: str
    cells: list[str]


@dataclass(frozen=True)
class RankedTable:
    """Runs whose scores can be compared, the best first."""

    title: str
    columns: list[str]
    rows: list[Row]
    notes: list[str]


@dataclass(frozen=True)
class Ranking:
    groups: list[RankedTable]
    notes: list[str]
    settings: dict[str, list[str]]  # those that differ -> their value in each run, in the order of the logs

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    @property
    def has_settings_beside(self) -> bool:
        return len(self.settings) <= MOST_SETTINGS_BESIDE


@dataclass(frozen=True)
class _Run:
    place: int
    label: str
    log: RunLog
    recipe: SavedRecipe
    score: HeldOut | None


def describe_ranking(paths: Sequence[Path]) -> str:
    """The table of some run folders or logs, as text that is safe to print. Unreadable ones are named below it."""
    logs, unreadable = [], []
    for path in paths:
        try:
            logs.append(read_log(path))
        except InputError as error:
            unreadable.append(str(error))
    return ranking_text(rank_runs(logs), unreadable)


def run_labels(paths: Sequence[str]) -> list[str]:
    """A short label for each path, without the leading folders and the file name that all share."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    parts = [path[:-1] if path[-1] == STATE_FILE else path for path in parts]
    folders = zip(*(path[:-1] for path in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(path[shared:]) for path in parts]


def rank_runs(logs: Sequence[RunLog]) -> Ranking:
    recipes, labels = [saved_recipe(log) for log in logs], run_labels([log.path for log in logs])
    chosen = {str(recipe.settings.get("run.keep_best")) for recipe in recipes}  # if all agree, it is what matters
    metric = chosen.pop() if len(chosen) == 1 else ""
    runs = [
        _Run(
            place, label, log, recipe, results.held_out(log, metric) or results.held_out(log, results.main_metric(log))
        )
        for place, (label, log, recipe) in enumerate(zip(labels, logs, recipes, strict=True))
    ]
    comparable: list[list[_Run]] = []
    for run in (run for run in runs if run.score):
        if alike := next((group for group in comparable if not any(_obstacles([run, own]) for own in group)), None):
            alike.append(run)
        else:
            comparable.append([run])
    groups = [_ranked(group) for group in sorted(comparable, key=len, reverse=True)]
    if unscored := [run for run in runs if not run.score]:
        groups.append(_group("Not ranked, for lack of a held-out score", unscored, [""] * len(unscored), []))
    notes = []
    if len(comparable) > 1:
        obstacles = ", ".join(_obstacles([group[0] for group in comparable]))
        notes.append(f"Scores in different tables cannot be compared. The runs differ in: {obstacles}.")
    return Ranking(groups, notes, differing_settings(logs, recipes))


def _obstacles(runs: Sequence[_Run]) -> list[str]:
    """What keeps the scores of these runs from being compared."""
    return list(dict.fromkeys(key.partition(": ")[0] for key in differing([_meaning_of_score(run) for run in runs])))


def _meaning_of_score(run: _Run) -> dict[str, Any]:
    """All that is known of what a run's score measures. A key begins with what the user would call it."""
    assert run.score is not None
    metric, settings = run.score.metric, run.recipe.settings
    meaning: dict[str, Any] = {"the metric": metric}
    if digest := run.recipe.digests.get("data.eval"):
        meaning["the held-out rows"] = digest
    if run.score.is_loss:
        return meaning | {f"the loss: {key}": value for key, value in settings.items() if key.startswith(LOSS_KEYS)}
    is_total = metric in Metric.HELD_OUT_REWARD.value
    if is_total and settings:
        meaning["the rewards: in the recipe"] = sorted(settings["rewards"])
    if is_total and (names := sorted(results.held_out_rewards(run.log))):
        meaning["the rewards: in the log"] = names
    for key, value in settings.items():
        table, _, own = key.rpartition(".")
        is_part = table.startswith("rewards.") and metric.startswith(f"eval_rewards/{table.removeprefix('rewards.')}/")
        value = os.path.basename(value) if own == "use" and isinstance(value, str) else value  # projects get copied
        if own in OPERATIONAL:
            continue
        if table == "environment":
            meaning[f"the environment: {own}"] = value
        elif (is_total and table.startswith("rewards.")) or (is_part and own != "weight"):
            meaning[f"the {'reward weights' if own == 'weight' else 'rewards'}: {key}"] = value
    return meaning


def _ranked(runs: Sequence[_Run]) -> RankedTable:
    scores = {run.place: run.score for run in runs if run.score}
    sample = scores[runs[0].place]
    costs = {place: score.final.value * (1 if sample.is_loss else -1) for place, score in scores.items()}
    runs = sorted(runs, key=lambda run: costs[run.place] if math.isfinite(costs[run.place]) else math.inf)
    finite = [cost for cost in costs.values() if math.isfinite(cost)]
    ranks = [
        str(1 + sum(cost < costs[run.place] for cost in finite)) if runs[1:] and costs[run.place] in finite else ""
        for run in runs
    ]
    title = f"Ranked by held-out {sample.name}, {'lowest' if sample.is_loss else 'highest'} first"
    if len(runs) == 1:
        return _group(f"Held-out {sample.name}", runs, ranks, [])
    notes, best = [], scores[runs[0].place].final
    if close := [run.label for run in runs[1:] if scores[run.place].final.is_within_noise_of(best)]:
        notes.append(f"Within the noise of the best ({results.SURE} standard errors): {', '.join(close)}.")
    if not all(run.recipe.digests for run in runs):
        notes.append("Not all of these logs say which rows were held out. The ranks hold only if they were the same.")
    if sample.is_loss and "model.name" in differing([run.recipe.settings for run in runs]):
        notes.append("The models differ, and losses compare only between models with the same tokenizer.")
    return _group(title, runs, ranks, notes)


def _group(title: str, runs: Sequence[_Run], ranks: Sequence[str], notes: list[str]) -> RankedTable:
    columns = {name: [cell(run) for run in runs] for name, cell in _columns(runs).items()}
    columns = {name: cells for name, cells in columns.items() if set(cells) != {ABSENT}}
    rows = [
        Row(run.place, run.label, rank, [cells[index] for cells in columns.values()])
        for index, (run, rank) in enumerate(zip(runs, ranks, strict=True))
    ]
    return RankedTable(title, list(columns), rows, notes)


def _columns(runs: Sequence[_Run]) -> dict[str, Callable[[_Run], str]]:
    if not (sample := runs[0].score):
        return {
            "training reward": lambda run: _training_end(run.log, Metric.REWARD),
            "training loss": lambda run: ABSENT if run.log.kind == "rl" else _training_end(run.log, Metric.LOSS),
            "steps": lambda run: _steps(run.log),
        }
    parts = {name: metric for run in runs for name, metric in results.held_out_rewards(run.log).items()}
    return {
        f"held-out {sample.name}": lambda run: str(run.score and run.score.final),
        "at step": lambda run: f"{run.score.final.step:,}" if run.score else ABSENT,
        "before training": lambda run: _start(run.score),
        **{name: _part(metric) for name, metric in parts.items() if len(parts) > 1 and metric != sample.metric},
        "steps": lambda run: _steps(run.log),
    }


def _start(score: HeldOut | None) -> str:
    return results.number(score.first.value) if score and score.first.step == 0 else ABSENT


def _part(metric: str) -> Callable[[_Run], str]:
    return lambda run: results.number(part.final.value) if (part := results.held_out(run.log, metric)) else ABSENT


def _training_end(log: RunLog, metric: Metric) -> str:
    if not (curve := log.as_logged(metric)):
        return ABSENT
    end = results.training_end(curve)
    return f"{end.values} ({end.basis})"


def _steps(log: RunLog) -> str:
    return f"{log.steps:,}" + (f" of {log.planned_steps:,}" if log.steps < log.planned_steps else "")


def ranking_text(ranking: Ranking, unreadable: Sequence[str]) -> str:
    values = {key: _abridged(texts) for key, texts in ranking.settings.items()}
    beside, paragraphs = values if ranking.has_settings_beside else {}, []
    for group in ranking.groups:
        rows = [[row.rank, row.label, *row.cells, *(own[row.run] for own in beside.values())] for row in group.rows]
        paragraphs.append([f"{group.title}:", *_aligned([["", "run", *group.columns, *beside], *rows]), *group.notes])
    if values and not beside:
        rows = [["", key, *(own[row.run] for row in ranking.rows)] for key, own in values.items()]
        paragraphs.append(["Settings that differ:", *_aligned([["", "", *(row.label for row in ranking.rows)], *rows])])
    paragraphs.append([*ranking.notes, *(f"Not in the table: {reason}" for reason in unreadable)])
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in paragraphs if lines)


def _abridged(texts: Sequence[str]) -> list[str]:
    """Long values, such as prompts, cut to the stretch in which they begin to differ."""
    shared = len(os.path.commonprefix([text for text in texts if text != ABSENT]))  # noqa: RUF071 - not paths
    start = shared - LONGEST_VALUE // 4 if max(map(len, texts)) > LONGEST_VALUE and shared > LONGEST_VALUE // 2 else 0
    return [
        text
        if text == ABSENT
        else "…" * (start > 0) + text[start : start + LONGEST_VALUE] + "…" * (len(text) > start + LONGEST_VALUE)
        for text in texts
    ]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines of a table. They are never wrapped or cut to a terminal's width, so that no figure is lost."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return ["  ".join(row).rstrip() for row in padded]
