"""Defines what steers the training loop: a recipe's intervals, or a TRL script's callbacks."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from transformers import TrainerControl

from grouptune.core.state import TrainerState
from grouptune.doctor.log import Dialect
from grouptune.methods.protocol import Evaluator
from grouptune.training.job import Job
from grouptune.training.loop.trackers import Trackers
from grouptune.training.settings import RunSettings


@dataclass(frozen=True)
class BestRule:
    """Says by which held-out metric a run picks its best step, and what it does with that step."""

    metric: str
    higher_is_better: bool
    keep: bool  # save a checkpoint at each improvement
    restore: bool  # and end with that model


class Host(Protocol):
    """Receives the training loop's events, and tells it when to log, evaluate, save and stop."""

    control: TrainerControl  # the loop does what its flags ask, and clears them
    evaluators: Mapping[str, Evaluator]  # by the prefix of their metrics
    dialect: Dialect  # whose option names the doctor's advice uses

    @property
    def stop_on(self) -> Collection[str]: ...

    @property
    def best(self) -> BestRule | None: ...

    @property
    def saves_optimizer(self) -> bool: ...

    def on(self, event: str, state: TrainerState, **details: Any) -> None:
        """Handle a `transformers.TrainerCallback` event, named without "on_", or one of two others.

        "samples" has the `groups` to show, and "checkpoint" has the `folder` that rank 0 is writing.
        """


class RecipeHost:
    """Steers the loop by the intervals in a recipe's [run] table, and passes its events on to the trackers."""

    saves_optimizer = True
    dialect: Dialect = "recipe"

    def __init__(self, job: Job, trackers: Trackers | None = None) -> None:
        self._trackers = trackers
        self._settings: RunSettings = job.recipe.run
        self.control, self.stop_on = TrainerControl(), self._settings.stop_on
        self.evaluators: Mapping[str, Evaluator] = {"eval": job.method} if job.has_held_out else {}
        metric = self._settings.keep_best
        self.best = BestRule(metric, not metric.endswith("loss"), keep=True, restore=True) if metric else None

    def on(self, event: str, state: TrainerState, **details: Any) -> None:
        if self._trackers:
            self._trackers.on(event, state, **details)
        step, control = state.global_step, self.control
        if event == "train_begin":
            control.should_evaluate = step == 0
        elif event == "step_end":
            last = step == state.max_steps
            control.should_log = last or step % state.logging_steps == 0
            control.should_evaluate = last or step % state.eval_steps == 0
            control.should_save = last or step % state.save_steps == 0
