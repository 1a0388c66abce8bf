"""Shows a run's progress, answers and findings, and keeps its log and report on disk up to date."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from grouptune.core.samples import SavedGroup
from grouptune.core.state import TrainerState
from grouptune.doctor.live import Watch
from grouptune.doctor.log import Dialect, RunLog
from grouptune.doctor.settings import KnownSettings
from grouptune.report.live import LiveReport
from grouptune.report.terminal import ProgressView, describe_samples
from grouptune.report.wording import describe_finding
from grouptune.runs.samples import drop_samples_after
from grouptune.training.job import Job

REPORT_FILE = "report.html"
LOG_WRITE_SHARE = 0.01  # of the run's time, at most: the log is written whole, and it grows


class Reporter:
    """Tells the user about a run while it trains, in the terminal and in the run's folder."""

    def __init__(self, job: Job, state: TrainerState, dialect: Dialect) -> None:
        self._state, self._run = state, Path(job.recipe.output_dir)
        self._samples_to_print = job.recipe.run.print_samples
        self._dialect, self._facts = dialect, KnownSettings.of_recipe(job.recipe.model_dump())
        self._watch = Watch(dialect, self._facts)
        self._next_write = 0.0
        self._workers = job.workers
        self.view = ProgressView(state.global_step, job.steps, quiet=not job.workers.is_first)
        self._report = LiveReport(self._run / REPORT_FILE, self._log, self.view.say)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Show progress during the block, and write the log and the report however it ends."""
        self._workers.on_rank_zero(lambda: drop_samples_after(self._run, self._state.global_step))
        with self.view:
            try:
                yield
            finally:
                if self._workers.is_first:
                    self._state.write(self._run)
                    self._report.write(is_training=False)

    def logged(self, stop_on: Collection[str]) -> str | None:
        """Save and diagnose the log after a new row, and return the code of a finding that is in `stop_on`."""
        if (start := time.monotonic()) >= self._next_write:
            self._state.write(self._run)
            self._next_write = start + (time.monotonic() - start) / LOG_WRITE_SHARE
        self._report.write_if_due()
        for finding in self._watch.new_findings(vars(self._state)):
            self.view.say(describe_finding(finding))
        return next((code for code in self._watch.confirmed if code in stop_on), None)

    def show(self, groups: Sequence[SavedGroup]) -> None:
        """Print as many of the sampled answers as `run.print_samples` asks for."""
        if self._samples_to_print:
            self.view.say(describe_samples(groups, self._samples_to_print))

    def write_report(self) -> None:
        self._report.write()

    def _log(self) -> RunLog:
        log = RunLog.from_state(vars(self._state), str(self._run), self._dialect, self._facts)
        return replace(log, folder=self._run)
