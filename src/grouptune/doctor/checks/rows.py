"""Names the training rows that teach nothing, from the file that a run keeps of them."""

from collections.abc import Sequence

from grouptune.doctor.advice import diagnosis, finding
from grouptune.doctor.findings import Finding, figure
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.runs.tied_rows import LEVELS, TIED_ROWS_FILE, TiedRow, TiedRows

NAMED_ROWS = 5  # of each level
WORDING = {"bottom": "at the bottom", "middle": "short of the top", "top": "at the top"}


@diagnosis(
    "Some rows always tie",
    rank=215,
    usual=(
        "A row whose answers all have the same reward teaches nothing. Below the top it is out of reach, or its gold "
        "answer is wrong. At the top, it earned the run's highest reward from the start.",
        "Check the gold answers of the rows below the top, and mend or drop them. Drop most of those at the top.",
    ),
)
def tied_rows(log: RunLog) -> Finding | None:
    saved = TiedRows.read(log.folder) if log.folder else None
    if saved is None or not 1 <= saved.step <= log.steps:  # the log may be that of an earlier checkpoint
        return None
    by_level = {level: [row for row in saved.rows if row.level == level] for level in LEVELS}
    counts = [f"{len(rows):,} {WORDING[level]} ({_places(rows)})" for level, rows in by_level.items() if rows]
    if not counts:
        return None
    evidence = (
        f"Of {saved.redrawn:,} rows that were drawn more than once, these keep tying: {'; '.join(counts)}. The run's "
        f"rewards range from {figure(saved.lowest)} to {figure(saved.highest)}. {TIED_ROWS_FILE} lists every such row."
    )
    return finding(log, "tied_rows", "info", (1, saved.step), evidence)


def _places(rows: Sequence[TiedRow]) -> str:
    """Of the rows that were drawn most often, with the file named once: "train.jsonl, line 7, line 9"."""
    first, *others = (row.place for row in sorted(rows, key=lambda row: -row.draws)[:NAMED_ROWS])
    file = first.rpartition(", ")[0] + ", "
    return ", ".join([first, *(place.removeprefix(file) for place in others), *["…"] * (len(rows) > NAMED_ROWS)])
