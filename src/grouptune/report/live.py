"""Keep the HTML report of a run up to date while it trains."""

import time
from collections.abc import Callable
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.log import RunLog
from grouptune.report.page import write_report

TIME_SHARE = 0.01  # of the run's time, at most, goes into writes that are only due to a new row


class LiveReport:
    """Rewrites a run's HTML report as its log grows. A failed write gives one warning and does not stop the run."""

    def __init__(self, file: Path, read_log: Callable[[], RunLog], warn: Callable[[str], None]) -> None:
        self._file, self._read_log, self._warn = file, read_log, warn
        self._next_write, self._last_seconds, self._last_warning = 0.0, 0.0, ""

    def write_if_due(self) -> None:
        if time.monotonic() >= self._next_write:
            self.write()

    def write(self, is_training: bool = True) -> None:
        """Write the report now, and put off the next routine write in proportion to the time that it took."""
        start, log = time.monotonic(), self._read_log()
        try:
            write_report([diagnose(log)], self._file, is_training=is_training)
        except InputError as error:
            if str(error) != self._last_warning:
                self._warn(f"warning: {error}")
            self._last_warning = str(error)
        seconds = time.monotonic() - start
        # One slow write, such as the first, which compiles the template, says little about the next.
        self._next_write, self._last_seconds = start + min(seconds, self._last_seconds) / TIME_SHARE, seconds
