"""Turn charts into the data that the page draws: thinned and smoothed lines, marks of findings, and notes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouptune.doctor.diagnose import Diagnosis
from grouptune.doctor.log import LARGEST_VALUE, Metric, Series, Values
from grouptune.doctor.scores import standard_errors
from grouptune.report import wording
from grouptune.report.curves import HELD_OUT, Chart

MAX_WHOLE_ROWS, THINNED_ROWS = 5000, 2000  # a longer curve is thinned
MIN_ROWS_TO_SMOOTH = 40
CHOSEN_COLOURS, SHADES = 8, 3  # in report.css

Plot = dict[str, Any]  # what assets/chart.html shows. Its "data" goes to charts.js, and holds no text from the log


@dataclass(frozen=True)
class ShownRun:
    """A diagnosed run with the label and the colour that it has on the page."""

    label: str
    diagnosis: Diagnosis
    colour: str | None  # None for a report's only run, in whose charts colours tell training from held-out rows

    @cached_property
    def step_range(self) -> tuple[int, int]:
        """The first and the last step on the run's axis."""
        spans = [curve.span for curve in self.diagnosis.log.metrics.values()] or [(0, 1)]
        first, last = min(span[0] for span in spans), max(span[1] for span in spans)
        return (first, last) if first < last else (max(0, first - 1), last + 1)


class Line(NamedTuple):
    """One curve of one run, with its label and colour in a plot."""

    run: ShownRun
    label: str
    curve: Series
    colour: str


def colour(index: int, count: int = 2) -> str:
    """Return one of `count` colours. Many are spread around the hues, and neighbours also differ in lightness."""
    if count <= CHOSEN_COLOURS:
        return f"var(--line-{index})"
    hue = 255 + 360 * index / (SHADES * math.ceil(count / SHADES))
    return f"oklch(var(--shade-{index % SHADES}) 0.15 {hue % 360:.1f})"


def plot_of(run: ShownRun, chart: Chart, finding: int | None = None) -> Plot:
    """Prepare one chart of one run, marking the finding with the given index or else all that concern its curves."""
    lines = [Line(run, label, own, run.colour or colour(int(own.is_held_out))) for label, own in chart.curves.items()]
    marks = [
        {"number": index + 1, "severity": found.severity, "steps": found.steps}
        for index, found in enumerate(run.diagnosis.findings)
        if finding in (None, index) and any(line.curve.name in found.metrics for line in lines)
    ]
    return _plot(chart.title, lines, chart.logarithmic, marks)


def overlay(runs: Sequence[ShownRun], charts: Sequence[Sequence[Chart]]) -> list[Plot]:
    """Lay the charts of all runs over each other, with at most one line of each run in a plot."""
    if len(runs) == 1:
        return [plot_of(runs[0], chart) for chart in charts[0]]
    lines: dict[str, list[Line]] = {}
    titles: list[str] = []
    for run, own in zip(runs, charts, strict=True):
        place = len(titles)  # a chart that earlier runs lack goes before the one that it precedes in this run
        for chart in reversed(own):
            for label, curve in reversed(chart.curves.items()):
                title = chart.title + HELD_OUT * (curve.is_held_out and label.endswith(HELD_OUT))
                if title not in lines:
                    titles.insert(place, title)
                place = titles.index(title)
                lines.setdefault(title, []).append(Line(run, label, curve, run.colour or ""))
    logarithmic = {chart.title for own in charts for chart in own if chart.logarithmic}
    return [_plot(title, lines[title], title in logarithmic, []) for title in titles]


def _plot(title: str, lines: list[Line], logarithmic: bool, marks: list[Any]) -> Plot:
    values = np.concatenate([line.curve.values[np.isfinite(line.curve.values)] for line in lines])
    logarithmic = logarithmic and bool((values > 0).any() and (values >= 0).all())
    drawn = [_line_data(line, logarithmic) for line in lines]
    notes = [
        (f"{line.run.label}: " if line.run.colour else "") + note
        for line, data in zip(lines, drawn, strict=True)
        for note in _notes(line, logarithmic, len(data["steps"]))
    ]
    data = {"logarithmic": logarithmic, "marks": marks, "lines": drawn}
    return {"title": title, "lines": lines, "notes": notes, "data": data}


def _notes(line: Line, logarithmic: bool, drawn: int) -> list[str]:
    curve, notes = line.curve, []
    if stretch := wording.describe_not_finite(curve):
        notes.append(f"{line.label} is {stretch}.")
    if logarithmic and (zeros := np.count_nonzero(curve.values == 0)):
        notes.append(f"{line.label} is 0 in {zeros:,} of {len(curve):,} rows: the ticks at the foot of the log scale.")
    if drawn < len(curve):
        notes.append(f"{drawn:,} of the {len(curve):,} rows of {line.label} are drawn, with all peaks and dips.")
    return notes


def _line_data(line: Line, logarithmic: bool) -> dict[str, Any]:
    curve = line.curve
    is_drawable = np.isfinite(curve.values) & ((curve.values > 0) | (not logarithmic))
    rows = _rows_to_draw(curve.values, is_drawable)
    is_exact = curve.is_held_out or curve.name in (*Metric.LEARNING_RATE.value, "epoch")
    is_noisy = np.count_nonzero(is_drawable) >= MIN_ROWS_TO_SMOOTH and not is_exact
    errors = np.array(standard_errors(line.run.diagnosis.log, curve[rows]))
    gaps = np.diff(curve.steps[rows])
    return {
        "heldOut": curve.is_held_out,
        "runRange": line.run.step_range,
        # A row stands for the steps around it, and in a thinned curve also for the rows that were left out.
        "interval": float(np.median(gaps) if rows.all() else gaps.max()) if len(gaps) else 0,
        "steps": curve.steps[rows].tolist(),
        "values": _rounded(curve.values[rows]),
        "errors": _rounded(errors) if np.isfinite(errors).any() else None,
        "smooth": _rounded(_smooth(curve.values, is_drawable, logarithmic)[rows], 4) if is_noisy else None,
    }


def _rows_to_draw(values: Values, is_drawable: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Thin a long curve to the lowest and highest row of each short stretch, and the rows at the edges of its gaps."""
    if len(values) <= MAX_WHOLE_ROWS:
        return np.ones(len(values), bool)
    width = math.ceil(2 * len(values) / THINNED_ROWS)
    starts, kept = np.arange(0, len(values), width), np.zeros(len(values), bool)
    edges = np.flatnonzero(np.diff(is_drawable))
    edges = edges[np.unique(edges // width, return_index=True)[1]]
    for sign in (1, -1):
        signed = np.pad(np.where(is_drawable, sign * values, np.inf), (0, -len(values) % width), constant_values=np.inf)
        kept[starts + signed.reshape(-1, width).argmin(1)] = True
    kept[[0, -1, *edges, *(edges + 1)]] = True
    return kept


def _smooth(values: Values, is_drawable: NDArray[np.bool_], logarithmic: bool) -> Values:
    """Return a centred moving average whose window narrows towards the first row, where curves are steepest.

    It passes over single rows that cannot be drawn, and is NaN in longer stretches of them.
    """
    own = values[is_drawable].clip(-LARGEST_VALUE, LARGEST_VALUE)
    own, rows = np.log(own) if logarithmic else own, np.arange(len(own))
    reach = np.minimum(max(2, len(own) // 30), (rows + 1) // 2)
    first, last = rows - reach, np.minimum(rows + reach + 1, len(own))
    sums = np.concatenate([[0], np.cumsum(own)])
    places, every = np.flatnonzero(is_drawable), np.arange(len(values))
    smooth = np.interp(every, places, (sums[last] - sums[first]) / (last - first), np.nan, np.nan)
    gaps = np.diff(places, prepend=places[0], append=places[-1])[np.searchsorted(places, every)]
    smooth[~is_drawable & (gaps > max(2, len(values) // 30))] = np.nan
    return np.exp(smooth) if logarithmic else smooth


def _rounded(values: Values, digits: int = 6) -> list[float | str]:
    """Round values for JSON, writing those that are not finite as text that JavaScript's Number() can read."""
    return [
        float(f"{value:.{digits}g}") if math.isfinite(value) else f"{value}".replace("inf", "Infinity")
        for value in values.tolist()
    ]
