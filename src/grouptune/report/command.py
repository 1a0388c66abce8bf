"""Run `grouptune doctor`, and print each diagnosis as `Text`, in which rich reads no markup."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from grouptune.core.errors import InputError
from grouptune.core.files import to_json
from grouptune.doctor.diagnose import Diagnosis, diagnose
from grouptune.doctor.log import LARGEST_VALUE, RunLog, Series
from grouptune.doctor.readers import read_logs
from grouptune.report import wording
from grouptune.report.curves import Chart, charts_of, other_metrics
from grouptune.report.ranking import rank_runs, ranking_text
from grouptune.report.terminal import one_line

BARS = "▁▂▃▄▅▆▇█"
ASCII_BARS = "_.-~=+*#"
NOT_FINITE = "!"
STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan", "healthy": "bold green"}


def run_doctor(paths: list[str], as_json: bool, html: Path | None, fail_on: str | None) -> int:
    """Diagnose each log, print the results and return the exit status. An unreadable log does not stop the others."""
    if html:
        if html.suffix.lower() == ".json":  # `--html *.json` would write over the first log
            raise InputError(f"--html {html}: name the HTML file to write, such as report.html")
        from grouptune.report import page  # Jinja2 takes a tenth of the time that a diagnosis may

        page.check_report_path(html)
    runs, unreadable = [], []
    for path in paths:
        try:
            logs = read_logs(path)
        except InputError as error:
            print(f"error: {one_line(str(error))}", file=sys.stderr)
            unreadable.append(str(error))
            continue
        for run in map(diagnose, logs):
            runs.append(run)
            if as_json:
                print(_json_line(run))
            else:
                print_summary(Console(), run)
    if len(runs) > 1 and not as_json:
        table = ranking_text(rank_runs([run.log for run in runs]), unreadable)
        Console().print(Text(table), soft_wrap=True)
    if html and runs:
        page.write_report(runs, html, unreadable)
        print(f"Wrote {one_line(str(html))}", file=sys.stderr)
    if unreadable:
        return 2
    return int(any(fail_on and finding.is_at_least(fail_on) for run in runs for finding in run.findings))


def _json_line(diagnosis: Diagnosis) -> str:
    log, fields = diagnosis.log, ("code", "severity", "steps", "evidence")
    findings = [
        {name: getattr(finding, name) for name in fields}
        | {"advice": f"{finding.cause} {finding.advice}"}
        | ({"task": finding.task} if finding.task else {})
        | {"actions": list(finding.actions), "explains": [effect.code for effect in finding.effects]}
        for finding in diagnosis.findings
    ]
    return to_json({"path": log.path, "kind": log.kind, "steps": log.steps, "findings": findings})


def print_summary(console: Console, diagnosis: Diagnosis) -> None:
    """Print a run's verdict, its findings and a sparkline for each of its main curves."""
    log, (headline, tone) = diagnosis.log, wording.verdict(diagnosis)
    console.print(Text.assemble((one_line(log.path), "bold"), "  ", wording.describe_run(log)), soft_wrap=True)
    console.print(Text(headline, STYLES[tone]))
    for remark in wording.remarks(diagnosis):
        console.print(Text(one_line(remark)))
    for finding in diagnosis.findings:
        title, where = one_line(finding.title), f" ({finding.code}, {wording.describe_steps(finding)})"
        console.print(Text.assemble("\n", (f"{finding.severity}: ", STYLES[finding.severity]), (title, "bold"), where))
        cause, advice = (("\nLikely cause: ", "dim"), finding.cause), (("\nTry: ", "dim"), finding.advice)
        console.print(Padding(Text.assemble(one_line(finding.evidence), *cause, *advice), (0, 0, 0, 2), expand=False))
    console.print()
    charts = charts_of(log)
    console.print(_sparklines(console, log, charts) if charts else Text(wording.describe_no_curves(log)))
    others = len(other_metrics(log, charts))
    notes = [f"--html shows these and the log's {wording.count(others, 'other metric')}." * bool(others and charts)]
    notes += [wording.describe_unjudged(diagnosis)]
    console.print(Text("".join(f"{one_line(note)}\n" for note in notes if note), "dim"))


def sparkline(curve: Series, width: int, bars: str = BARS) -> str:
    """Draw a curve as text, with a bar for the mean of each stretch of rows, or "!" where one is not finite."""
    values = np.where(np.isfinite(curve.values), curve.values.clip(-LARGEST_VALUE, LARGEST_VALUE), np.nan)
    means = np.array([part.mean() for part in np.array_split(values, min(width, len(curve)))])
    if not len(finite := means[~np.isnan(means)]):
        return NOT_FINITE * len(means)
    extent = np.ptp(finite)
    heights = (means - finite.min()) / extent if extent > 1e-6 * np.abs(finite).max() else 0 * means
    return "".join(NOT_FINITE if np.isnan(height) else bars[round(height * (len(bars) - 1))] for height in heights)


def _sparklines(console: Console, log: RunLog, charts: Sequence[Chart]) -> Table:
    is_ascii = console.options.ascii_only
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=28, overflow="fold")
    for label, curve in (item for chart in charts for item in chart.curves.items()):
        line = sparkline(curve, max(8, min(40, console.width - 84)), ASCII_BARS if is_ascii else BARS)
        values, basis = wording.describe_change(log, curve)
        basis = "; ".join(filter(None, [basis, wording.describe_not_finite(curve)]))
        values, basis = (text.replace("→", "->") if is_ascii else text for text in (values, basis))
        table.add_row(Text(one_line(label)), Text(line, "blue"), Text(values), Text(basis, "dim"))
    return table
