"""Write the report: one HTML file that holds its own scripts, styles and data."""

import re
import time
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from grouptune.core.errors import InputError
from grouptune.core.files import write_file
from grouptune.doctor.diagnose import Diagnosis
from grouptune.report import plots, wording
from grouptune.report.answers import sampled_answers
from grouptune.report.curves import Chart, charts_of, has_one_reward, other_metrics, reward_names
from grouptune.report.plots import Plot, ShownRun
from grouptune.report.ranking import rank_runs, run_labels
from grouptune.report.terminal import escaped, one_line

ASSETS = Path(__file__).parent / "assets"
# How the report of every version begins. The title lists the runs, so it may be long.
OPENING = re.compile(r'<!DOCTYPE html>\s*<html lang="en">\s*<head>.*?<title>[^<]* · grouptune \w+</title>', re.S)
OPENING_BYTES = 2**18
MAX_OTHER_CHARTS = 200
MAX_CHARTS_OF_A_FINDING = 2


def write_report(
    runs: Sequence[Diagnosis], file: Path, unreadable: Sequence[str] = (), is_training: bool = False
) -> None:
    """Write the HTML report of some runs, with the reasons why others were unreadable.

    With `is_training`, the open page watches its file for changes.
    """
    logs = [run.log for run in runs]
    colours = [plots.colour(index, len(runs)) if len(runs) > 1 else None for index in range(len(runs))]
    shown = list(map(ShownRun, run_labels(logs), runs, colours))
    names = {tuple(reward_names(log)) for log in logs} - {()}
    with_each_reward = len(names) > 1 or not all(has_one_reward(log) for log in logs if reward_names(log))
    charts = [charts_of(log, with_each_reward) for log in logs]
    context = {
        "runs": [_run_context(run, own) for run, own in zip(shown, charts, strict=True)],
        "ranking": rank_runs(logs) if len(runs) > 1 else None,
        "plots": plots.overlay(shown, charts),
        "others": _other_metrics(shown, charts),
        "unreadable": list(map(one_line, unreadable)),
        "written": round(1000 * time.time()) if is_training else None,
    }
    write_page("report.html", context, file)


def write_page(template: str, context: dict[str, Any], file: Path) -> None:
    """Fill in one of the templates in assets/, and write it where there is no file or only an earlier page."""
    check_report_path(file)
    page = _templates().get_template(template).render(context)
    try:
        write_file(file.resolve(), page)
    except OSError as error:
        raise InputError(f"cannot write the report to {file}: {error.strerror}") from None


def check_report_path(file: Path) -> None:
    """Raise InputError if writing a report to this path would overwrite anything but a report or an empty file."""
    try:
        if not file.exists():
            return
        if not file.is_file():
            raise OSError(0, "it is a folder" if file.is_dir() else "it is not a file")
        with file.open("rb") as stream:
            start = stream.read(OPENING_BYTES)
    except OSError as error:
        raise InputError(f"cannot write the report to {file}: {error.strerror}") from None
    if start and not OPENING.match(start.decode(errors="replace")):
        raise InputError(f"{file} exists and is not a report, so it is left as it is and no report is written there")


@cache
def _templates() -> Environment:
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
    return environment


@cache
def _asset(name: str) -> Markup:
    return Markup((ASSETS / name).read_text(encoding="utf-8"))


def _run_context(run: ShownRun, charts: Sequence[Chart]) -> dict[str, Any]:
    figures = [
        (label, wording.describe_change(run.diagnosis.log, curve))
        for chart in charts
        if chart.is_result
        for label, curve in sorted(chart.curves.items(), key=lambda item: not item[1].is_held_out)
    ]
    headline, tone = wording.verdict(run.diagnosis)
    return vars(run) | {
        "log": run.diagnosis.log,
        "headline": headline,
        "tone": tone,
        "figures": figures,
        "remarks": wording.remarks(run.diagnosis),
        "has_curves": bool(charts),
        "finding_plots": [_finding_plots(run, charts, index) for index in range(len(run.diagnosis.findings))],
        "answers": sampled_answers(run.diagnosis.log),
    }


def _finding_plots(run: ShownRun, charts: Sequence[Chart], index: int) -> list[Plot]:
    found: dict[str, Chart] = {}
    metrics = run.diagnosis.log.metrics
    for metric in run.diagnosis.findings[index].metrics:
        own = Chart(metric, {metric: metrics[metric]}) if metric in metrics else None
        if chart := next((chart for chart in charts if any(c.name == metric for c in chart.curves.values())), own):
            found[chart.title] = chart
    return [plots.plot_of(run, chart, index) for chart in list(found.values())[:MAX_CHARTS_OF_A_FINDING]]


def _other_metrics(runs: Sequence[ShownRun], charts: Sequence[Sequence[Chart]]) -> dict[str, Any]:
    """Prepare the metrics that are in no main chart: plots of those with several rows, and the values of the rest."""
    logs = [run.diagnosis.log for run in runs]
    metrics = list(map(other_metrics, logs, charts))
    curves = sorted({curve.name for own in metrics for curve in own if len(curve) > 1})
    drawn = set(curves[:MAX_OTHER_CHARTS])
    others = [[Chart(curve.name, {curve.name: curve}) for curve in own if curve.name in drawn] for own in metrics]
    single = [[curve for curve in own if len(curve) == 1 and curve.name not in drawn] for own in metrics]
    once = [{c.name: wording.describe_change(log, c) for c in own} for log, own in zip(logs, single, strict=True)]
    return {
        "plots": plots.overlay(runs, others),
        "not_drawn": curves[MAX_OTHER_CHARTS:],
        "once": {name: [own.get(name) for own in once] for name in sorted(set[str]().union(*once))},
    }
