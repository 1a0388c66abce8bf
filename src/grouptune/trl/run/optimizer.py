"""Chooses a script's optimizer, and keeps its learning-rate scheduler in step with the training loop."""

import copy
import inspect
import warnings
from typing import Any

from torch.optim import Optimizer
from transformers import Trainer, get_scheduler
from transformers.trainer_optimizer import is_optimizer_factory

from grouptune.core.errors import InputError
from grouptune.core.state import TrainerState
from grouptune.engine.torch_optimizers import decay_groups
from grouptune.models.lora.adapters import Model
from grouptune.trl.configs.classes import Config
from grouptune.trl.configs.translate import OPTIMIZERS


class ScriptOptimizer:
    """Holds a trainer's optimizer and scheduler. Each is the script's own, or is made from the config for each run.

    A run calls `for_engine`, `start` and then `follow` after each step and evaluation. Checkpoints hold no state of
    the scheduler, because a resumed run replays its steps.
    """

    def __init__(self, args: Config, given: tuple[Any, Any], class_and_kwargs: Any) -> None:
        if given[0] is not None and class_and_kwargs:
            raise InputError("give an optimizer in optimizers or in optimizer_cls_and_kwargs, not in both")
        self._args, self._class_and_kwargs = args, class_and_kwargs
        self.use(given[0])
        self.use_schedule(given[1])

    def use(self, optimizer: Optimizer | None) -> None:
        """Train with the script's own optimizer from the next run on, or with the config's if it is None."""
        self.present: Any = optimizer
        self._own = optimizer

    def use_schedule(self, scheduler: Any) -> None:
        """Take the rates from the script's own scheduler from the next run on, or from the config if it is None."""
        self.scheduler = self._own_scheduler = scheduler
        self._first: tuple[dict[str, Any], list[Any]] | None = None  # the state and the rates at step 0

    @property
    def is_built_in(self) -> bool:
        """Return True if the engine's own AdamW does all that the script asks for."""
        return not (self._own or self._own_scheduler or self._class_and_kwargs) and self._args.optim in OPTIMIZERS

    def for_engine(self, model: Model) -> Optimizer | None:
        """Return the optimizer for a new run, made as transformers makes it, or None if the engine makes its own."""
        self.present, self.scheduler = self._own, self._own_scheduler
        if self.present is None and not self.is_built_in:
            kind, options = self._class_and_kwargs or Trainer.get_optimizer_cls_and_kwargs(self._args, model)
            groups = decay_groups((each for each in model.parameters() if each.requires_grad), self._args.weight_decay)
            groups = (options := dict(options)).pop("params", groups)
            self.present = kind()(model, **options) if is_optimizer_factory(kind) else kind(groups, **options)
        if callable(getattr(self.present, "train", None)):
            raise InputError("a schedule-free optimizer is not supported: it swaps the weights for each evaluation")
        return self.present

    def start(self, optimizer: Optimizer, steps: int, is_resumed: bool) -> None:
        """Set up the scheduler at step 0 of a run that will take `steps` steps with `optimizer`."""
        args, self.present, self._taken = self._args, optimizer, 0
        if self._own_scheduler is None:
            lengths = args.get_warmup_steps(steps), steps
            self.scheduler = get_scheduler(args.lr_scheduler_type, optimizer, *lengths, args.lr_scheduler_kwargs or {})
            return
        groups = self.scheduler.optimizer.param_groups
        if self._follows_a_metric and args.eval_strategy == "no":
            raise InputError(f"{type(self.scheduler).__name__} follows an evaluation metric, so set eval_strategy")
        if self.scheduler.optimizer is not optimizer and len({float(group["lr"]) for group in groups}) > 1:
            raise InputError("the scheduler has several rates, so pass its optimizer with it in optimizers")
        if is_resumed and self._first:  # this trainer has advanced it already
            state, rates = copy.deepcopy(self._first)
            self.scheduler.load_state_dict(state)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        self._first = copy.deepcopy((self.scheduler.state_dict(), [group["lr"] for group in groups]))

    def follow(self, state: TrainerState) -> None:
        """Step the scheduler once for each of the run's steps, or each of its evaluations, that it has not yet seen."""
        due: list[Any] = [()] * (state.global_step - self._taken)
        if self._follows_a_metric:
            metric = "eval_" + (self._args.metric_for_best_model or "loss").removeprefix("eval_")
            due = [(row[metric],) for row in state.log_history if metric in row and row["step"]][self._taken :]
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
            for arguments in due:
                self.scheduler.step(*arguments)
        self._taken += len(due)
        if self.scheduler.optimizer is not self.present:  # the script gave it without its optimizer
            for group in self.present.param_groups:
                group["lr"] = self.scheduler.optimizer.param_groups[0]["lr"]

    @property
    def _follows_a_metric(self) -> bool:
        return "metrics" in inspect.signature(self.scheduler.step).parameters
