"""A diagnosis in the terminal. Everything is printed as `Text`, in which rich reads no markup."""

from collections.abc import Sequence

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from grouptune.doctor.diagnose import Diagnosis
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import LARGEST_VALUE, RunLog
from grouptune.report import results, wording
from grouptune.report.curves import Chart, charts_of, other_metrics

BARS = "▁▂▃▄▅▆▇█"
ASCII_BARS = "_.-~=+*#"
NOT_FINITE = "!"
STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "info": "bold cyan",
    "healthy": "bold green",
    "neutral": "bold",
}


def print_summary(console: Console, log: RunLog, diagnosis: Diagnosis) -> None:
    console.print(Text.assemble((wording.one_line(log.path), "bold"), "  ", wording.describe_run(log)), soft_wrap=True)
    console.print(Text(wording.verdict(diagnosis), STYLES[wording.tone(diagnosis)]))
    for remark in wording.remarks(log, diagnosis):
        console.print(Text(wording.one_line(remark)))
    for finding in diagnosis.findings:
        title, where = wording.one_line(finding.title), f" ({finding.code}, {wording.describe_steps(finding)})"
        console.print(Text.assemble("\n", (f"{finding.severity}: ", STYLES[finding.severity]), (title, "bold"), where))
        body = Text.assemble(
            wording.one_line(finding.evidence),
            ("\nLikely cause: ", "dim"),
            wording.one_line(finding.cause),
            ("\nTry: ", "dim"),
            wording.one_line(finding.advice),
        )
        console.print(Padding(body, (0, 0, 0, 2), expand=False))
    console.print()
    charts = charts_of(log)
    console.print(_sparklines(console, log, charts) if charts else Text(wording.describe_no_curves(log)))
    others = len(other_metrics(log, charts))
    notes = [f"--html shows these and the log's {wording.count(others, 'other metric')}." * bool(others and charts)]
    notes += [wording.describe_unjudged(diagnosis)]
    console.print(Text("".join(f"{wording.one_line(note)}\n" for note in notes if note), "dim"))


def sparkline(curve: Series, width: int, bars: str = BARS) -> str:
    """One bar for the mean of each stretch of rows, or NOT_FINITE if the stretch has NaN or an infinity."""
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
        change = results.change_of(log, curve)
        basis = "; ".join(filter(None, [change.basis, wording.describe_not_finite(curve)]))
        values, basis = (text.replace("→", "->") if is_ascii else text for text in (change.values, basis))
        table.add_row(Text(wording.one_line(label)), Text(line, "blue"), Text(values), Text(basis, "dim"))
    return table
