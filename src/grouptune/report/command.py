"""`grouptune doctor`."""

import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from grouptune.core.errors import InputError
from grouptune.core.files import to_json
from grouptune.doctor.diagnose import Diagnosis, diagnose
from grouptune.doctor.findings import SEVERITIES
from grouptune.doctor.readers.trainer_state import RunLog, read_log
from grouptune.report.ranking import rank_runs, ranking_text
from grouptune.report.summary import print_summary
from grouptune.report.wording import one_line


def run_doctor(paths: list[str], as_json: bool, html: Path | None, fail_on: str | None) -> int:
    """Diagnose each log, print the results and return the exit status. An unreadable log does not stop the others."""
    if html and html.suffix.lower() == ".json":  # `--html *.json` would write over the first log
        raise InputError(f"--html {html}: name the HTML file to write, such as report.html")
    if html:
        from grouptune.report import page  # Jinja2 takes a tenth of the time that a diagnosis may

        page.check_report_path(html)
    runs, unreadable = [], []
    for path in paths:
        try:
            log = read_log(path)
        except InputError as error:
            print(f"error: {one_line(str(error))}", file=sys.stderr)
            unreadable.append(str(error))
            continue
        diagnosis = diagnose(log)
        runs.append((log, diagnosis))
        if as_json:
            print(_json_line(log, diagnosis))
        else:
            print_summary(Console(), log, diagnosis)
    if len(runs) > 1 and not as_json:
        table = ranking_text(rank_runs([log for log, _ in runs]), unreadable)
        Console().print(Text(table), soft_wrap=True)
    if html and runs:
        page.write_report(runs, html, unreadable)
        print(f"Wrote {one_line(str(html))}", file=sys.stderr)
    if unreadable:
        return 2
    failing = SEVERITIES[SEVERITIES.index(fail_on) :] if fail_on else ()
    return int(any(finding.severity in failing for _, diagnosis in runs for finding in diagnosis.findings))


def _json_line(log: RunLog, diagnosis: Diagnosis) -> str:
    findings = [
        {
            "code": finding.code,
            "severity": finding.severity,
            "steps": finding.steps,
            "evidence": finding.evidence,
            "advice": f"{finding.cause} {finding.advice}",
        }
        for finding in diagnosis.findings
    ]
    return to_json({"path": log.path, "kind": diagnosis.kind, "steps": diagnosis.steps, "findings": findings})
