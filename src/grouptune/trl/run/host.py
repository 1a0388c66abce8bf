"""Lets a script's transformers callbacks steer grouptune's training loop."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler, ExportableState

from grouptune.core.errors import InputError
from grouptune.core.state import TrainerState
from grouptune.doctor.log import Dialect
from grouptune.methods.protocol import Evaluator
from grouptune.runs.checkpoints import Checkpoint
from grouptune.training.loop.host import BestRule
from grouptune.training.loop.trackers import send_samples
from grouptune.trl.configs.classes import Config
from grouptune.trl.doctor import DoctorCallback
from grouptune.trl.run.optimizer import ScriptOptimizer

CALLBACKS_FILE = "callback_states.json"
INTERVALS = ("logging_steps", "eval_steps", "save_steps")


class CallbackHost:
    """Passes the loop's events to a script's callbacks, which decide when it logs, evaluates, saves and stops.

    It owns the `state` and the `control` that scripts read from their trainer.
    """

    dialect: Dialect = "trl"
    resumed: Checkpoint | None = None  # from which the next run goes on
    saved_step = 0  # of the present run's last checkpoint

    def __init__(self, args: Config, handler: CallbackHandler, optimizer: ScriptOptimizer) -> None:
        self._args, self._handler, self._optimizer = args, handler, optimizer
        self.state, self.control = transformers.TrainerState(), transformers.TrainerControl()
        self.state.is_world_process_zero = args.process_index == 0
        self.state.is_local_process_zero = args.local_process_index == 0
        self.evaluators: Mapping[str, Evaluator] = {}
        self._is_training = False

    @property
    def loop_state(self) -> TrainerState:
        """Return the state that the callbacks see, as the class that grouptune's loop uses."""
        return TrainerState(**{field.name: getattr(self.state, field.name) for field in fields(TrainerState)})

    @property
    def stop_on(self) -> set[str]:
        return {code for item in self._handler.callbacks if isinstance(item, DoctorCallback) for code in item.stop_on}

    @property
    def saves_optimizer(self) -> bool:
        return not self._args.save_only_model

    @property
    def best(self) -> BestRule | None:
        args, restore = self._args, self._args.load_best_model_at_end
        if args.metric_for_best_model is None:
            return None
        metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        return BestRule(metric, args.greater_is_better, keep=restore or args.save_strategy == "best", restore=restore)

    def on(self, event: str, state: TrainerState, **details: Any) -> None:
        """Handle one of the loop's events: advance the scheduler if it is due, and call the callbacks."""
        args, handler = self._args, self._handler
        if event == "train_begin":
            self._begin(state)
        vars(self.state).update(vars(state))
        self._is_training &= event != "train_end"
        if event in ("train_begin", "step_end", "evaluate") and self._is_training:
            self._optimizer.follow(state)
        if event == "samples":
            is_wanted = getattr(args, "log_completions", False) and self.state.is_world_process_zero
            for callback in handler.callbacks if is_wanted else ():
                send_samples(callback, details["groups"], state.global_step, 1 if args.log_unique_prompts else None)
            return
        if event == "checkpoint":
            self._save_callback_states(details["folder"] / CALLBACKS_FILE)
            return
        if event in ("train_begin", "save"):
            self.saved_step = state.global_step
        if "logs" in details:
            details["logs"] = {name: value for name, value in details["logs"].items() if name != "step"}
        self.control = getattr(handler, f"on_{event}")(args, self.state, self.control, **details)
        if event == "train_begin" and args.eval_on_start:
            self.control.should_evaluate = True
        if self.control.should_epoch_stop:
            raise InputError("a callback set should_epoch_stop, which is not supported; should_training_stop is")

    def _begin(self, state: TrainerState) -> None:
        self.state.compute_steps(self._args, state.max_steps)
        vars(state).update({name: getattr(self.state, name) for name in INTERVALS})
        self._handler.optimizer, self._handler.lr_scheduler = self._optimizer.present, self._optimizer.scheduler
        self._is_training = True
        if self.resumed and self._args.restore_callback_states_from_checkpoint:
            self._restore_callback_states(self.resumed.path / CALLBACKS_FILE)

    def _save_callback_states(self, file: Path) -> None:
        """Write the attributes of the callbacks that export any, such as early stopping's count."""
        if stateful := [callback for callback in self._handler.callbacks if isinstance(callback, ExportableState)]:
            states = [[type(callback).__name__, callback.state()["attributes"]] for callback in stateful]
            file.write_text(json.dumps(states), encoding="utf-8")

    def _restore_callback_states(self, file: Path) -> None:
        """Give each callback the attributes that a callback of the same class saved, in their order."""
        waiting = list(self._handler.callbacks)
        for kind, attributes in json.loads(file.read_text(encoding="utf-8")) if file.is_file() else ():
            if callback := next((callback for callback in waiting if type(callback).__name__ == kind), None):
                vars(callback).update(attributes)
                waiting.remove(callback)
