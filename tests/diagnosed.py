"""The doctor's findings by code, for a log that a test writes and for a run's folder."""

import re

import numpy as np

from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.log import RunLog
from grouptune.doctor.readers import read_log


def rows_of(columns, every=1):
    """A row for each value of the columns, which may also be single numbers. NaN leaves the metric out of that row."""
    rows = np.stack(np.broadcast_arrays(*columns.values()), axis=-1).tolist()
    return [
        {name: value for name, value in zip(columns, row, strict=True) if not np.isnan(value)} | {"step": every * n}
        for n, row in enumerate(rows, 1)
    ]


def in_rows(rows):
    return _by_code(RunLog.from_state({"log_history": rows}, "run", "recipe"))


def in_run(folder):
    return _by_code(read_log(folder))


def severity(findings, code):
    return findings[code].severity if code in findings else None


def conflicts(findings):
    """The options that the advice moves both ways, read from its words and not from the names of its actions."""
    text = " ".join(finding.advice for finding in findings).lower().replace("train for longer", "raise max_steps")
    moves = re.findall(r"\b(raise|lower) (?:\w+\.)?(\w+)", text.replace("run.steps", "max_steps"))
    moves += [(way, "prompts") for way in re.findall(r"(harder|easier) prompts", text)]
    moves += [(way, "the run") for way in re.findall(r"go back to|(?<!or )start again", text)]
    return {option for way, option in moves for other, same in moves if option == same and way != other}


def _by_code(log):
    return {finding.code: finding for finding in diagnose(log).findings}
