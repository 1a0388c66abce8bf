"""Runs grouptune's doctor inside any trainer that is built on transformers' `Trainer`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grouptune.core.errors import InputError, suggestion
from grouptune.doctor.findings import CODES
from grouptune.doctor.live import Watch
from grouptune.doctor.log import RunLog
from grouptune.doctor.settings import KnownSettings
from grouptune.report.live import LiveReport
from grouptune.report.terminal import printable
from grouptune.report.wording import describe_finding
from grouptune.training.loop.reporter import REPORT_FILE
from grouptune.trl.configs.classes import Config


class DoctorCallback(TrainerCallback):
    """Prints each of the doctor's findings once and writes report.html. A code in `stop_on` saves and stops the run."""

    def __init__(self, stop_on: Iterable[str] = ()) -> None:
        self.stop_on = frozenset([stop_on] if isinstance(stop_on, str) else stop_on)
        if unknown := sorted(self.stop_on - set(CODES)):
            raise InputError(f"stop_on: there is no finding {unknown[0]!r}. {suggestion(unknown[0], CODES)}")
        self._watch: Watch | None = None
        self._report: LiveReport | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        def read_log() -> RunLog:
            return RunLog.from_state(vars(state), args.output_dir, "trl", _log_settings(args))

        # grouptune's own trainers have the doctor built in, and take only `stop_on` from here.
        self._watch = None if isinstance(args, Config) else Watch("trl", _log_settings(args))
        writes = self._watch and state.is_world_process_zero
        self._report = LiveReport(Path(args.output_dir) / REPORT_FILE, read_log, _say) if writes else None

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Every process looks, so that all of them stop at the same step.
        for finding in self._watch.new_findings(vars(state)) if self._watch else ():
            if state.is_world_process_zero:
                _say(describe_finding(finding))
        if self._watch and not self.stop_on.isdisjoint(self._watch.confirmed):
            control.should_save = control.should_training_stop = True
        if self._report:
            self._report.write_if_due()

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._report:
            self._report.write()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._report:
            self._report.write(is_training=False)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _log_settings(args: TrainingArguments) -> KnownSettings:
    return KnownSettings(max_tokens=getattr(args, "max_completion_length", None), beta=getattr(args, "beta", None))
