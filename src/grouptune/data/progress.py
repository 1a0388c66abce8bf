"""Report progress during a long pass over rows."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_REPORT, LATER_REPORTS = 2.0, 10.0  # seconds


def with_progress(items: Iterable[T], activity: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and log how many are done if the loop over them takes more than a few seconds."""
    due = time.monotonic() + FIRST_REPORT
    for count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) > due:
            log.info(f"{activity}: {count:,}" + (f" of {total:,}" if total else "") + " rows")
            due = now + LATER_REPORTS
