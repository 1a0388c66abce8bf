"""Updates the master weights, with a schedule, gradient clipping, loss scaling and skipping of NaN gradients."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import get_scheduler

from grouptune.core.errors import InputError, TrainingError, first_line
from grouptune.core.state import Metrics
from grouptune.engine.parallel.tensor_files import read_tensors, stored_parts, write_tensors
from grouptune.engine.parallel.workers import ALONE, Workers
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.torch_optimizers import build_optimizers
from grouptune.models.weights import MasterWeights

log = logging.getLogger(__name__)

OPTIMIZER_FILE = "optimizer.safetensors"
MAX_SKIPS = 5  # steps in a row with a non-finite gradient, counted once the loss scale is down to 1
ENDLESS_SCHEDULES = "constant", "inverse_sqrt"  # which do not depend on the length of training
FIRST_SCALE, STEPS_TO_DOUBLE = 2.0**12, 2000


class Optimizer:
    """Turns the gradients on a model into an update of its fp32 master weights, through PyTorch's optimizers."""

    def __init__(
        self,
        weights: MasterWeights,
        settings: OptimizerSettings,
        total_steps: int | None,
        scale_loss: bool,
        workers: Workers = ALONE,
        rates: Mapping[str, float] | None = None,
        embeddings: Collection[str] = (),
        given: torch.optim.Optimizer | None = None,
    ) -> None:
        """Build the optimizer and its schedule. `rates` gives some parameters, by name, their own peak rate.

        `given` is a user's own optimizer over the model's parameters. Its rates are then left to its owner.
        """
        self._weights, self._settings, self._workers, self._given = weights, settings, workers, given
        self._main_rate = settings.learning_rate or max((rates or {}).values(), default=0.0)  # the one that is logged
        self._schedule = _schedule(settings, self._main_rate, total_steps)
        self.inner = [given] if given else build_optimizers(settings, weights.tensors, rates or {}, embeddings)
        if given and not _rebind(given, weights.parameters, weights.tensors):
            raise InputError("the optimizer has none of the model's trainable parameters. Make it after any adapter")
        self._groups = [group for optimizer in self.inner for group in optimizer.param_groups]
        self._first_groups = [dict(group) for group in self._groups]
        # fp16 gradients underflow unless the loss is scaled up. GradScaler would judge each worker's slices alone.
        self._scales_loss, self.loss_scale = scale_loss, FIRST_SCALE if scale_loss else 1.0
        self._skips = self._good_steps = 0

    def step(
        self, step: int, before_update: Callable[[], None] = lambda: None, learning_rate: float | None = None
    ) -> Metrics:
        """Apply the gradients and clear them. Steps count from 1, and `learning_rate` replaces the schedule's.

        `before_update` is called first, and may change this worker's unclipped gradients on the model's parameters.
        """
        rate = self._set_rates(step, learning_rate)
        for gradient in self._weights.gradients().values():
            if self._scales_loss:
                gradient /= self.loss_scale
        before_update()
        norm = self._sum_gradients()
        finite = math.isfinite(norm.item())
        before = self._weights.sample()
        if finite:
            if 0 < self._settings.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(self._weights.tensors.values(), self._settings.max_grad_norm, norm)
            for optimizer in self.inner:
                optimizer.step()
            self._weights.refresh_model()
        if self._scales_loss:
            self._good_steps = (self._good_steps + 1) % STEPS_TO_DOUBLE if finite else 0
            self.loss_scale *= 1 if self._good_steps else 2 if finite else 0.5
        self._weights.drop_gradients()
        if self._given:
            self._given.zero_grad()  # it may hold parameters that are not the model's
        self._count_skip(step, finite)
        return {
            "grad_norm": norm.item(),
            "learning_rate": rate,
            "weight_change": fmean(self._workers.gather((self._weights.sample() - before).abs().mean().item())),
            "skipped_step": int(not finite),
        }

    def release(self) -> None:
        """Point a user's own optimizer back at the model's parameters, in place of the fp32 master weights."""
        if self._given:
            _rebind(self._given, self._weights.tensors, self._weights.parameters)

    def _set_rates(self, step: int, asked: float | None) -> float:
        """Set each group's learning rate for this step, and return the one to log."""
        if self._given:
            for group in self._groups if asked is not None else ():
                group["lr"] = asked
            return float(self._groups[0]["lr"])
        share = self._schedule(step - 1)
        for group in self._groups:
            relative = group["peak_rate"] / self._main_rate if self._main_rate else 1.0
            group["lr"] = group["peak_rate"] * share if asked is None else asked * relative
        return self._main_rate * share if asked is None else asked

    def _sum_gradients(self) -> Tensor:
        """Sum the gradients over the workers, and return the norm of the result."""
        whole, sliced = list[Tensor](), list[Tensor]()  # FSDP has summed the slices already
        for name, gradient in self._weights.gradients().items():
            (sliced if name in self._weights.sliced else whole).append(gradient)
        self._workers.all_reduce(whole)
        norm = torch.nn.utils.get_total_norm(whole)
        if not sliced:
            return norm
        self._workers.all_reduce([squares := torch.nn.utils.get_total_norm(sliced).square()])
        return (squares + norm.square()).sqrt()

    def save(self, folder: Path) -> None:
        """Write the state of each parameter under its name, so that any number of workers can load it."""
        states = {tensor: state for optimizer in self.inner for tensor, state in optimizer.state.items()}
        tensors = {
            f"{name}:{key}": _as_tensor(value)
            for name, tensor in self._weights.tensors.items()
            for key, value in states.get(tensor, {}).items()
            if value is not None
        }
        for number, (group, first) in enumerate(zip(self._groups, self._first_groups, strict=True)):
            # Some optimizers keep a count or an estimate in their groups.
            changed = (
                key for key, value in group.items() if isinstance(value, int | float) and value != first.get(key)
            )
            tensors |= {f"{number}:{key}": _as_tensor(group[key]) for key in changed if "lr" not in key.split("_")}
        tensors["counters"] = torch.tensor([self._skips, self.loss_scale, self._good_steps], dtype=torch.float64)

        def join(entry: str, values: Tensor) -> Tensor:
            return self._weights.joined(entry.rpartition(":")[0], values)

        write_tensors(folder / OPTIMIZER_FILE, tensors, self._workers, join)

    def load(self, folder: Path) -> None:
        """Restore the optimizer's state from a checkpoint folder, or raise InputError if it has none."""
        if not stored_parts(folder / OPTIMIZER_FILE):
            raise InputError(f"{folder} holds a model and no optimizer, so a run cannot resume from it")
        owners = {
            tensor: (optimizer, group)
            for optimizer in self.inner
            for group in optimizer.param_groups
            for tensor in group["params"]
        }
        for entry, stored in read_tensors(folder / OPTIMIZER_FILE):
            name, _, key = entry.rpartition(":")
            if entry == "counters":
                skips, scale, good_steps = stored.tolist()
                self._skips, self._good_steps = int(skips), int(good_steps)
                self.loss_scale = scale if self._scales_loss and (good_steps or scale != 1) else self.loss_scale
            elif name.isdigit():
                self._groups[int(name)][key] = stored.item()
            elif (tensor := self._weights.tensors.get(name)) in owners:  # loading leaves out idle adapter layers
                assert tensor is not None
                (optimizer, group), value = owners[tensor], self._weights.own_part(name, stored)
                # As in torch, a step count lies on the CPU unless a kernel reads it.
                on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
                is_number = not value.ndim and value.dtype in (torch.int64, torch.float64)
                optimizer.state[tensor][key] = (
                    value.item() if is_number else value.to("cpu" if on_host else tensor.device, copy=True)
                )

    def _count_skip(self, step: int, finite: bool) -> None:
        if finite:
            self._skips = 0
            return
        log.warning(f"Step {step}: the gradient is not finite, so the update was skipped.")
        self._skips += self.loss_scale <= 1
        if self._skips >= MAX_SKIPS:
            raise TrainingError(
                f"The gradient was not finite in {MAX_SKIPS} steps in a row. Lower optimizer.learning_rate, "
                'or try model.dtype = "float32".'
            )


def check_optimizer(settings: OptimizerSettings, total_steps: int | None) -> None:
    """Raise InputError for an optimizer or a schedule that cannot be made, before any model is loaded."""
    build_optimizers(settings, {"matrix": torch.zeros(1, 1)}, {}, ())
    _schedule(settings, settings.learning_rate, total_steps)


def _schedule(settings: OptimizerSettings, peak_rate: float, total_steps: int | None) -> Callable[[int], float]:
    """Return the learning-rate schedule, as a function from the steps taken to a fraction of the peak rate."""
    if total_steps is None and (settings.schedule not in ENDLESS_SCHEDULES or 0 < settings.warmup_steps < 1):
        raise InputError("this schedule depends on the length of training; give that as `steps`")
    asked = settings.warmup_steps
    warmup = int(asked) if asked >= 1 else math.ceil((total_steps or 0) * asked)
    name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
    stand_in = torch.optim.SGD([torch.zeros(1)], peak_rate or 1.0)  # transformers reads the peak rate from it
    try:
        return get_scheduler(name, stand_in, warmup, total_steps, settings.schedule_kwargs).lr_lambdas[0]
    except (TypeError, ValueError) as error:
        raise InputError(f"the arguments of the {settings.schedule} schedule: {first_line(error)}") from None


def _rebind(optimizer: torch.optim.Optimizer, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> bool:
    """Replace an optimizer's `old` tensors by the `new` ones of the same names, and return whether it had any."""
    replacements = {tensor: new[name] for name, tensor in old.items()}
    held = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor in replacements]
    for group in optimizer.param_groups:
        group["params"] = [replacements.get(tensor, tensor) for tensor in group["params"]]
    for tensor in held:
        if tensor in optimizer.state:
            optimizer.state[replacements[tensor]] = optimizer.state.pop(tensor)
    return bool(held)


def _as_tensor(value: Any) -> Tensor:
    """Return a value of an optimizer's state as a tensor that safetensors can write. Python numbers get 64 bits."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    return value.clone() if value.numel() <= 256 else value  # 8-bit AdamW's states share their small tables
