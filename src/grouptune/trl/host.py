"""Lets transformers' callbacks steer the loop."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler

from grouptune.core.errors import InputError
from grouptune.core.samples import SavedGroup
from grouptune.core.state import TrainerState
from grouptune.doctor.readers.trainer_state import Dialect
from grouptune.methods.protocol import Evaluator
from grouptune.training.host import BestRule
from grouptune.training.trackers import send_samples
from grouptune.trl.callback_states import save_callback_states
from grouptune.trl.configs import Config
from grouptune.trl.doctor import DoctorCallback

INTERVALS = ("logging_steps", "eval_steps", "save_steps")


class CallbackHost:
    dialect: Dialect = "trl"

    def __init__(self, args: Config, handler: CallbackHandler) -> None:
        self._args, self._handler = args, handler
        self.state, self.control = transformers.TrainerState(), transformers.TrainerControl()
        self.state.is_world_process_zero = args.process_index == 0
        self.state.is_local_process_zero = args.local_process_index == 0
        self.evaluators: Mapping[str, Evaluator] = {}

    @property
    def stop_on(self) -> set[str]:
        return {code for item in self._handler.callbacks if isinstance(item, DoctorCallback) for code in item.stop_on}

    @property
    def saves_optimizer(self) -> bool:
        return not self._args.save_only_model

    @property
    def best(self) -> BestRule | None:
        args = self._args
        if args.metric_for_best_model is None:
            return None
        metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        restore = args.load_best_model_at_end
        return BestRule(metric, args.greater_is_better, keep=restore or args.save_strategy == "best", restore=restore)

    def on(self, event: str, state: TrainerState, **details: Any) -> None:
        if event == "train_begin":
            self.state.compute_steps(self._args, state.max_steps)
            vars(state).update({name: getattr(self.state, name) for name in INTERVALS})
        vars(self.state).update(vars(state))
        if event == "samples":
            self._log_completions(details["groups"])
            return
        if event == "checkpoint":
            save_callback_states(details["folder"], self._handler.callbacks)
            return
        if event in ("train_begin", "step_end"):
            self._advance_scheduler(state.global_step)
        if "logs" in details:
            details["logs"] = {name: value for name, value in details["logs"].items() if name != "step"}
        self.control = getattr(self._handler, f"on_{event}")(self._args, self.state, self.control, **details)
        if event == "train_begin" and self._args.eval_on_start:
            self.control.should_evaluate = True
        if self.control.should_epoch_stop:
            raise InputError("a callback set should_epoch_stop, which is not supported; should_training_stop is")

    def _advance_scheduler(self, step: int) -> None:
        """The loop sets each step's rate itself. The scheduler follows it, for callbacks and scripts to read."""
        self._handler.lr_scheduler.last_epoch = step - 1
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
            self._handler.lr_scheduler.step()

    def _log_completions(self, groups: Sequence[SavedGroup]) -> None:
        """Send the answers to the trackers that transformers' callbacks have started."""
        if not getattr(self._args, "log_completions", False) or not self.state.is_world_process_zero:
            return
        step, each = self.state.global_step, 1 if self._args.log_unique_prompts else None
        for callback in self._handler.callbacks:
            send_samples(callback, groups, step, each)
