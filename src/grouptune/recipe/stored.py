"""Forwards to runs/record.py until its last callers have moved there."""

from pathlib import Path
from typing import Any

from grouptune.runs.record import SavedRun
from grouptune.runs.record import named_run as named_run


def stored_values(run: Path) -> dict[str, Any]:
    return SavedRun.read(run).as_written()


def stored_digests(run: Path) -> dict[str, str]:
    return SavedRun.read(run).data_digests
