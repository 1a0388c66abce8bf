"""Read a CSV file from W&B: a chart's export, with columns such as "my-run - train/loss", or a run's history."""

import csv
import io
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice, product

from grouptune.core.errors import InputError
from grouptune.doctor.log import Metric, as_step
from grouptune.doctor.readers.rows import (
    VERL_NAMES,
    Row,
    Runs,
    is_training,
    with_verl_names_replaced,
    without_tracker_prefix,
)

log = logging.getLogger(__name__)

FILES = "wandb_export_*.csv"
LINES_ABOVE_THE_HEADER = 20
STEP_NAMES = ("global_step", "trainer/global_step", "training/global_step", "step", "_step")  # the best first
OTHER_AXES = re.compile(r"epoch|.*\btime\b.*")
KNOWN = {name for metric in Metric for name in metric.value} | {"eval_loss", *VERL_NAMES}
NOT_A_METRIC = re.compile(r"__(min|max)$|^_(?!step$)|^$|^unnamed: ", re.IGNORECASE)

Column = tuple[str, str]  # the run, which is "" in a column that all share, and the metric


def parse(text: str) -> Runs:
    """Return each run that has a column in the table."""
    lines = io.StringIO(text, newline="")
    for (above, line), delimiter in product(enumerate(islice(lines, LINES_ABOVE_THE_HEADER)), ",;\t|"):
        try:
            columns = _columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        except csv.Error:
            continue
        if _is_header(columns):
            lines.seek(0)
            return _runs(columns, _records(islice(lines, above + 1, None), delimiter, above + 1, columns))
    return {}


def _columns(header: list[str]) -> list[Column]:
    """Return the run and the metric of each column. Runs that share a name repeat its columns, and get numbers."""
    columns, seen = [], Counter[str]()
    for cell in header:
        run, metric = _column(cell)
        seen[cell] += 1
        columns.append((f"{run} ({seen[cell]})" if run and seen[cell] > 1 else run, metric))
    return columns


def _column(cell: str) -> Column:
    run, _, metric = " ".join(cell.split()).rpartition(" - ")
    name = without_tracker_prefix(metric)
    folded = without_tracker_prefix(metric.lower())
    return run, folded if folded in KNOWN or folded in STEP_NAMES else name


def _is_header(columns: list[Column]) -> bool:
    has_axis = any(name in STEP_NAMES or OTHER_AXES.fullmatch(name.lower()) for run, name in columns if not run)
    return has_axis and any(name in KNOWN or (run and name.endswith("__MIN")) for run, name in columns)


def _records(lines: Iterator[str], delimiter: str, above: int, columns: list[Column]) -> list[dict[Column, float]]:
    """Return the numbers in each line. A column of text is passed over, and text among numbers is refused."""
    reader, records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
    texts: dict[Column, str] = {}  # the first cell of each column that is no number
    wanted = [(index, column) for index, column in enumerate(columns) if not NOT_A_METRIC.search(column[1])]
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(columns) :])):
                raise InputError(f"has more cells at line {above + reader.line_num} than in its header")
            record = {}
            for index, column in wanted:
                if index < len(cells) and (cell := cells[index].strip()):
                    try:
                        record[column] = float(cell if delimiter == "," else cell.replace(",", "."))
                    except ValueError:
                        texts.setdefault(column, f"{cell[:40]!r} as {column[1]} at line {above + reader.line_num}")
            records.append(record)
    except csv.Error as error:
        raise InputError(f"is not valid CSV at line {above + reader.line_num}: {error}") from None
    for column, place in texts.items():
        if column[1] in KNOWN or column[1] in STEP_NAMES or any(column in record for record in records):
            raise InputError(f"has {place}, which is not a plain number. Use the file as W&B exported it.")
    return records


def _runs(columns: list[Column], records: list[dict[Column, float]]) -> Runs:
    rows: dict[str, list[Row]] = defaultdict(list)
    has_runs = any(run for run, _ in columns)
    for record in records:
        by_run: dict[str, Row] = defaultdict(dict)
        for (run, name), value in record.items():
            by_run[run][name] = value
        shared = by_run.pop("", {}) if has_runs else {}
        for run, row in by_run.items():
            if row.keys() - STEP_NAMES:
                rows[run].append(with_verl_names_replaced(shared | row))
    return {run: {"log_history": _numbered(own)} for run, own in rows.items()}


def _numbered(rows: list[Row]) -> list[Row]:
    """Give each row the trainer's step where the table has it, or else W&B's own, or else the row's number."""
    main = [row for row in rows if is_training(row)] or rows
    axis = next((name for name in STEP_NAMES if all(name in row for row in main)), "")
    if axis in ("", "_step"):
        log.info("The table lacks the trainer's steps. To get them, export it with train/global_step as the X axis.")
    steps = [as_step(row.get(axis)) if axis else number for number, row in enumerate(rows, 1)]
    shift = any(step == 0 and is_training(row) for step, row in zip(steps, rows, strict=True))  # W&B counts from 0
    return [
        {name: value for name, value in row.items() if name not in STEP_NAMES} | {"step": step + shift}
        for step, row in zip(steps, rows, strict=True)
        if step is not None
    ]
