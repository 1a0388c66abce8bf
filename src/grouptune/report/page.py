"""One HTML file that holds its own scripts, styles and data."""

import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from grouptune.doctor.diagnose import Diagnosis
from grouptune.errors import InputError
from grouptune.report import wording
from grouptune.report.answers import sampled_answers
from grouptune.report.curves import Chart, charts_of, start_and_end
from grouptune.runlog.files import write_file
from grouptune.runlog.reading import RunLog
from grouptune.runlog.series import Series, Values

ASSETS = Path(__file__).parent / "assets"
MAX_POINTS = 2000  # of one curve
MIN_ROWS_TO_SMOOTH = 40
HEADLINE_CHARTS = ("Reward", "Each reward", "Loss")


def write_report(runs: Sequence[tuple[RunLog, Diagnosis]], file: Path) -> None:
    if file.is_dir():
        raise InputError(f"cannot write the report to {file}: it is a folder")
    labels = _labels([log.path for log, _ in runs])
    shown = [_run_context(label, log, diagnosis) for label, (log, diagnosis) in zip(labels, runs, strict=True)]
    environment = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.get_template("report.html").render(
        runs=shown,
        data=[run["data"] for run in shown],
        wording=wording,
        asset=lambda name: Markup((ASSETS / name).read_text(encoding="utf-8")),
    )
    try:
        write_file(file, wording.encodable(page))
    except OSError as error:
        raise InputError(f"cannot write the report to {file}: {error.strerror}") from None


def _labels(paths: list[str]) -> list[str]:
    """A short label for each path, without the leading folders and the file name that all share."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    parts = [path[:-1] if path[-1] == "trainer_state.json" else path for path in parts]
    folders = zip(*(path[:-1] for path in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(path[shared:]) for path in parts]


def _run_context(label: str, log: RunLog, diagnosis: Diagnosis) -> dict[str, Any]:
    charts = charts_of(log)
    headline = [
        chart for chart in charts if chart.title in HEADLINE_CHARTS and (chart.title, log.kind) != ("Loss", "rl")
    ]
    marks = [
        {
            "severity": finding.severity,
            "steps": finding.steps,
            "metrics": finding.metrics,
            "chart": _title_of(finding.metrics, charts),
        }
        for finding in diagnosis.findings
    ]
    return {
        "label": label,
        "path": log.path,
        "diagnosis": diagnosis,
        "figures": [(name, start_and_end(curve)) for chart in headline for name, curve in chart.curves.items()],
        "answers": sampled_answers(log.folder) if log.folder else [],
        "data": {"label": label, "marks": marks, "charts": list(map(_chart, charts))},
    }


def _title_of(metrics: Sequence[str], charts: list[Chart]) -> str | None:
    return next(
        (chart.title for chart in charts if any(curve.name in metrics for curve in chart.curves.values())), None
    )


def _chart(chart: Chart) -> dict[str, Any]:
    # A step in which every group ties has a gradient norm of 0, which a log scale cannot show.
    is_logarithmic = chart.logarithmic and all((curve.values > 0).any() for curve in chart.curves.values())
    lines = [
        _line(label, curve[curve.values > 0] if is_logarithmic else curve, is_logarithmic)
        for label, curve in chart.curves.items()
    ]
    return {"title": chart.title, "logarithmic": is_logarithmic, "lines": lines}


def _line(label: str, curve: Series, is_logarithmic: bool) -> dict[str, Any]:
    rows = _downsample(curve.values)
    is_held_out = curve.name.startswith("eval_")
    is_noisy = len(curve) >= MIN_ROWS_TO_SMOOTH and not is_held_out and label != "learning_rate"
    smooth = np.exp(_smooth(np.log(curve.values))) if is_logarithmic else _smooth(curve.values)
    return {
        "label": label,
        "metric": curve.name,
        "heldOut": is_held_out,
        "steps": curve.steps[rows].tolist(),
        "values": _rounded(curve.values[rows]),
        "smooth": _rounded(smooth[rows]) if is_noisy else None,
    }


def _downsample(values: Values) -> list[int]:
    """The indices to draw: the lowest and highest of each short stretch, so that no spike is lost."""
    if len(values) <= MAX_POINTS:
        return list(range(len(values)))
    rows = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), MAX_POINTS // 2):
        rows |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return sorted(rows)


def _smooth(values: Values) -> Values:
    """A centred moving average whose window narrows towards the first row, where curves are steepest."""
    rows = np.arange(len(values))
    reach = np.minimum(max(2, len(values) // 30), (rows + 1) // 2)
    first, last = rows - reach, np.minimum(rows + reach + 1, len(values))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[last] - sums[first]) / (last - first)


def _rounded(values: Values) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
