"""One HTML file that holds its own scripts, styles and data."""

import re
import time
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from grouptune.core.errors import InputError
from grouptune.core.files import write_file
from grouptune.doctor.diagnose import Diagnosis
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.report import plots, results, wording
from grouptune.report.answers import sampled_answers
from grouptune.report.curves import Chart, charts_of, has_one_reward, is_held_out, other_metrics, reward_names
from grouptune.report.plots import Plot, ShownRun
from grouptune.report.ranking import rank_runs, run_labels
from grouptune.report.terminal import escaped

ASSETS = Path(__file__).parent / "assets"
# How the report of every version begins. The title lists the runs, so it may be long.
OPENING = re.compile(r'<!DOCTYPE html>\s*<html lang="en">\s*<head>.*?<title>[^<]* · grouptune doctor</title>', re.S)
OPENING_BYTES = 2**18
MOST_OTHER_CHARTS = 200
MOST_OTHER_POINTS = 400
MOST_CHARTS_OF_A_FINDING = 2


def write_report(
    runs: Sequence[tuple[RunLog, Diagnosis]], file: Path, unreadable: Sequence[str] = (), is_training: bool = False
) -> None:
    """`unreadable` says why each further path is missing. With `is_training`, an open page watches for rewrites."""
    check_report_path(file)
    labels, is_comparison = run_labels([log.path for log, _ in runs]), len(runs) > 1
    shown = [
        ShownRun(label, log, diagnosis, plots.colour(index) if is_comparison else None)
        for index, (label, (log, diagnosis)) in enumerate(zip(labels, runs, strict=True))
    ]
    names = {tuple(reward_names(run.log)) for run in shown} - {()}
    with_each_reward = len(names) > 1 or not all(has_one_reward(run.log) for run in shown if reward_names(run.log))
    charts = [charts_of(run.log, with_each_reward) for run in shown]
    page = _template().render(
        runs=[_run_context(run, own) for run, own in zip(shown, charts, strict=True)],
        ranking=rank_runs([run.log for run in shown]) if is_comparison else None,
        plots=plots.compared(shown, charts),
        others=_other_metrics(shown, charts),
        unreadable=list(map(wording.one_line, unreadable)),
        written=round(1000 * time.time()) if is_training else None,
    )
    try:
        write_file(file.resolve(), page)
    except OSError as error:
        raise InputError(f"cannot write the report to {file}: {error.strerror}") from None


def check_report_path(file: Path) -> None:
    """Refuse a path at which there is anything but a report or an empty file."""
    try:
        if not file.exists():
            return
        if not file.is_file():
            raise InputError(
                f"cannot write the report to {file}: it is {'a folder' if file.is_dir() else 'not a file'}"
            )
        with file.open("rb") as stream:
            start = stream.read(OPENING_BYTES)
    except OSError as error:
        raise InputError(f"cannot write the report to {file}: {error.strerror}") from None
    if start and not OPENING.match(start.decode(errors="replace")):
        raise InputError(f"{file} exists and is not a report, so it is left as it is and no report is written there")


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escaped(value) if type(value) is str else value,  # all text but our own markup
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals |= {"wording": wording, "asset": _asset}
    environment.filters["checksum"] = lambda text: f"{zlib.crc32(ascii(text).encode()):08x}"  # for ids that last
    return environment.get_template("report.html")


@cache
def _asset(name: str) -> Markup:
    return Markup((ASSETS / name).read_text(encoding="utf-8"))


def _run_context(run: ShownRun, charts: Sequence[Chart]) -> dict[str, Any]:
    figures = [
        (label, results.change_of(run.log, curve))
        for chart in charts
        if chart.is_result
        for label, curve in sorted(chart.curves.items(), key=lambda item: not is_held_out(item[1]))
    ]
    return vars(run) | {
        "figures": figures,
        "remarks": wording.remarks(run.log, run.diagnosis),
        "has_curves": bool(charts),
        "finding_plots": [_finding_plots(run, charts, index) for index in range(len(run.diagnosis.findings))],
        "answers": sampled_answers(run.log),
    }


def _finding_plots(run: ShownRun, charts: Sequence[Chart], index: int) -> list[Plot]:
    found: dict[str, Chart] = {}
    for metric in run.diagnosis.findings[index].metrics:
        own = Chart(metric, {metric: run.log.metrics[metric]}) if metric in run.log.metrics else None
        if chart := next((chart for chart in charts if any(c.name == metric for c in chart.curves.values())), own):
            found[chart.title] = chart
    return [plots.plot_of(run, chart, index) for chart in list(found.values())[:MOST_CHARTS_OF_A_FINDING]]


def _other_metrics(runs: Sequence[ShownRun], charts: Sequence[Sequence[Chart]]) -> dict[str, Any]:
    """The metrics that are in no main chart: plots of those with several rows, and the values of the others."""
    metrics = [other_metrics(run.log, own) for run, own in zip(runs, charts, strict=True)]
    curves = sorted({curve.name for own in metrics for curve in own if len(curve) > 1})
    drawn = set(curves[:MOST_OTHER_CHARTS])
    others = [[Chart(curve.name, {curve.name: curve}) for curve in own if curve.name in drawn] for own in metrics]
    once = [
        {curve.name: results.change_of(run.log, curve) for curve in own if len(curve) == 1 and curve.name not in drawn}
        for run, own in zip(runs, metrics, strict=True)
    ]
    return {
        "plots": plots.compared(runs, others, MOST_OTHER_POINTS),
        "not_drawn": curves[MOST_OTHER_CHARTS:],
        "once": {name: [own.get(name) for own in once] for name in sorted(set[str]().union(*once))},
    }
