"""Charts as the page draws them: the rows to draw, smoothed lines, marks of findings, and what cannot be drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouptune.doctor.diagnose import Diagnosis
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.series import Series, Values
from grouptune.doctor.readers.trainer_state import LARGEST_VALUE, RunLog
from grouptune.report import results, wording
from grouptune.report.curves import HELD_OUT, Chart, is_held_out

MOST_POINTS = 2000  # of one curve
MIN_ROWS_TO_SMOOTH = 40
GOLDEN_ANGLE = 137.5  # between hues, which keeps any number of them apart


@dataclass(frozen=True)
class ShownRun:
    label: str
    log: RunLog
    diagnosis: Diagnosis
    colour: str | None  # None for a report's only run, in whose charts colours tell training from held-out rows


@dataclass(frozen=True)
class Line:
    run: ShownRun
    label: str
    curve: Series
    colour: str


@dataclass(frozen=True)
class Plot:
    title: str
    lines: list[Line]
    notes: list[str]
    data: dict[str, Any]  # for charts.js. It holds no text from the log


def colour(index: int) -> str:
    return f"var(--line-{index}, hsl({index * GOLDEN_ANGLE % 360:.0f} 55% 50%))"


def step_range(runs: Sequence[ShownRun]) -> tuple[int, int]:
    spans = [curve.span for run in runs for curve in run.log.metrics.values()] or [(0, 1)]
    first, last = min(span[0] for span in spans), max(span[1] for span in spans)
    return (first, last) if first < last else (max(0, first - 1), last + 1)


def plot_of(run: ShownRun, chart: Chart, finding: int | None = None, most_points: int = MOST_POINTS) -> Plot:
    """A chart of one run. It marks the finding with that index, or else all that concern its curves."""
    lines = [Line(run, label, own, run.colour or colour(int(is_held_out(own)))) for label, own in chart.curves.items()]
    marks = [
        {"number": index + 1, "severity": found.severity, "steps": found.steps}
        for index, found in enumerate(run.diagnosis.findings)
        if finding in (None, index) and any(line.curve.name in found.metrics for line in lines)
    ]
    return _plot(chart.title, lines, chart.logarithmic, step_range([run]), marks, most_points)


def compared(runs: Sequence[ShownRun], charts: Sequence[Sequence[Chart]], most_points: int = MOST_POINTS) -> list[Plot]:
    """The charts of all runs, overlaid. A plot has at most one line of each run, so its colour names the run."""
    if len(runs) == 1:
        return [plot_of(runs[0], chart, None, most_points) for chart in charts[0]]
    lines: dict[str, list[Line]] = {}
    titles: list[str] = []
    for run, own in zip(runs, charts, strict=True):
        place = len(titles)  # a chart that earlier runs lack goes before the one that it precedes in this run
        for chart in reversed(own):
            for label, curve in reversed(chart.curves.items()):
                title = chart.title + HELD_OUT * (is_held_out(curve) and label.endswith(HELD_OUT))
                if title not in lines:
                    titles.insert(place, title)
                place = titles.index(title)
                lines.setdefault(title, []).append(Line(run, label, curve, run.colour or ""))
    logarithmic, steps = {chart.title for own in charts for chart in own if chart.logarithmic}, step_range(runs)
    return [_plot(title, lines[title], title in logarithmic, steps, [], most_points) for title in titles]


def _plot(
    title: str, lines: list[Line], logarithmic: bool, steps: tuple[int, int], marks: list[Any], most_points: int
) -> Plot:
    values = np.concatenate([line.curve.values[np.isfinite(line.curve.values)] for line in lines])
    logarithmic = logarithmic and bool((values > 0).any() and (values >= 0).all())
    drawn = [_line_data(line, logarithmic, most_points) for line in lines]
    notes = [
        (f"{line.run.label}: " if line.run.colour else "") + note
        for line, data in zip(lines, drawn, strict=True)
        for note in _notes(line, logarithmic, len(data["steps"]))
    ]
    return Plot(title, lines, notes, {"logarithmic": logarithmic, "range": steps, "marks": marks, "lines": drawn})


def _notes(line: Line, logarithmic: bool, drawn: int) -> list[str]:
    curve, notes = line.curve, []
    if stretch := wording.describe_not_finite(curve):
        notes.append(f"{line.label} is {stretch}.")
    if logarithmic and (zeros := np.count_nonzero(curve.values == 0)):
        notes.append(f"{line.label} is 0 in {zeros:,} of {len(curve):,} rows: the ticks at the foot of the log scale.")
    if drawn < len(curve):
        notes.append(f"{drawn:,} of the {len(curve):,} rows of {line.label} are drawn, with all peaks and dips.")
    return notes


def _line_data(line: Line, logarithmic: bool, most_points: int) -> dict[str, Any]:
    curve = line.curve
    is_drawable = np.isfinite(curve.values) & ((curve.values > 0) | (not logarithmic))
    rows = _rows_to_draw(curve.values, is_drawable, most_points)
    is_exact = is_held_out(curve) or curve.name in (*Metric.LEARNING_RATE.value, "epoch")
    is_noisy = np.count_nonzero(is_drawable) >= MIN_ROWS_TO_SMOOTH and not is_exact
    errors = results.standard_errors(line.run.log, curve[rows]).values
    return {
        "heldOut": is_held_out(curve),
        "runEnd": line.run.log.steps,
        "interval": float(np.median(np.diff(curve.steps))) if len(curve) > 1 else 0,
        "steps": curve.steps[rows].tolist(),
        "values": _rounded(curve.values[rows]),
        "errors": _rounded(errors) if np.isfinite(errors).any() else None,
        "smooth": _rounded(_smooth(curve.values, is_drawable, logarithmic)[rows], 4) if is_noisy else None,
    }


def _rows_to_draw(values: Values, is_drawable: NDArray[np.bool_], most: int) -> NDArray[np.bool_]:
    """Of each short stretch: the lowest and the highest row, and where it stops and starts being drawable."""
    if len(values) <= most:
        return np.ones(len(values), bool)
    width = math.ceil(2 * len(values) / most)
    starts, kept = np.arange(0, len(values), width), np.zeros(len(values), bool)
    edges = np.flatnonzero(np.diff(is_drawable))
    edges = edges[np.unique(edges // width, return_index=True)[1]]
    for sign in (1, -1):
        signed = np.pad(np.where(is_drawable, sign * values, np.inf), (0, -len(values) % width), constant_values=np.inf)
        kept[starts + signed.reshape(-1, width).argmin(1)] = True
    kept[[0, -1, *edges, *(edges + 1)]] = True
    return kept


def _smooth(values: Values, is_drawable: NDArray[np.bool_], logarithmic: bool) -> Values:
    """A centred moving average whose window narrows towards the first row, where curves are steepest.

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
    """For JSON. A value that is not finite becomes the text from which JavaScript's Number() reads it."""
    return [
        float(f"{value:.{digits}g}") if math.isfinite(value) else f"{value}".replace("inf", "Infinity")
        for value in values.tolist()
    ]
