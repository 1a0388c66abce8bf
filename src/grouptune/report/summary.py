"""A diagnosis in the terminal. Everything is printed as `Text`, in which rich reads no markup."""

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from grouptune.doctor.diagnose import Diagnosis
from grouptune.report import wording
from grouptune.report.curves import charts_of, start_and_end
from grouptune.runlog.reading import RunLog
from grouptune.runlog.series import Series

BARS = "▁▂▃▄▅▆▇█"
ASCII_BARS = "_.-~=+*#"
STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}


def print_summary(console: Console, log: RunLog, diagnosis: Diagnosis) -> None:
    worst = diagnosis.findings[0].severity if diagnosis.findings else None
    console.print(
        Text.assemble((wording.one_line(log.path), "bold"), "  ", wording.describe_run(diagnosis)), soft_wrap=True
    )
    console.print(Text(wording.verdict(diagnosis), STYLES[worst] if worst else "bold green"))
    for finding in diagnosis.findings:
        where = f" ({finding.code}, {wording.describe_steps(finding)})"
        console.print(
            Text.assemble("\n", (f"{finding.severity}: ", STYLES[finding.severity]), (finding.title, "bold"), where)
        )
        body = Text.assemble(
            wording.one_line(finding.evidence),
            ("\nLikely cause: ", "dim"),
            finding.cause,
            ("\nTry: ", "dim"),
            finding.advice,
        )
        console.print(Padding(body, (0, 0, 0, 2), expand=False))
    console.print()
    console.print(_sparklines(console, log))
    console.print(Text(f"{wording.describe_unjudged(diagnosis)}\n", "dim"))


def sparkline(curve: Series, width: int, bars: str = BARS) -> str:
    means = np.array([part.mean() for part in np.array_split(curve.values, min(width, len(curve)))])
    extent = np.ptp(means)
    heights = (means - means.min()) / extent if extent > 1e-6 * np.abs(means).max() else np.zeros(len(means))
    return "".join(bars[round(height * (len(bars) - 1))] for height in heights)


def _sparklines(console: Console, log: RunLog) -> Table:
    is_ascii = console.options.ascii_only
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=28, overflow="fold")
    for chart in charts_of(log):
        for label, curve in chart.curves.items():
            line = sparkline(curve, max(8, min(40, console.width - 56)), ASCII_BARS if is_ascii else BARS)
            change = start_and_end(curve).replace("→", "->" if is_ascii else "→")
            table.add_row(Text(wording.one_line(label)), Text(line, "blue"), Text(change))
    return table
