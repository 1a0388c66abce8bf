"""AdamW on the master weights, with the schedule, clipping, loss scaling and a guard against NaN."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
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
from grouptune.models.lora.adapters import require_bitsandbytes
from grouptune.models.weights import MasterWeights
from grouptune.runs.checkpoints import OPTIMIZER_FILE

log = logging.getLogger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")
MAX_SKIPS = 5  # in a row, beyond those that the loss scale explains
FIRST_SCALE, STEPS_TO_DOUBLE = 2.0**12, 2000


class Optimizer:
    def __init__(
        self,
        weights: MasterWeights,
        settings: OptimizerSettings,
        total_steps: int,
        scale_loss: bool,
        workers: Workers = ALONE,
        own_rates: Mapping[str, float] | None = None,
        other: Callable[[list[dict[str, Any]]], torch.optim.Optimizer] | None = None,
    ) -> None:
        """`own_rates` gives some parameters, by name, another peak rate. All follow one schedule, in proportion.

        `other` makes a script's own choice of optimizer from the groups of parameters.
        """
        self._weights, self._settings, self._workers = weights, settings, workers
        self._tensors = list(weights.tensors.values())
        by_rate: dict[float, list[Tensor]] = {settings.learning_rate: []}
        for name, tensor in weights.tensors.items():
            by_rate.setdefault((own_rates or {}).get(name, settings.learning_rate), []).append(tensor)
        self._main_rate = settings.learning_rate or max(by_rate)  # which is logged, and which the schedule knows
        groups: list[dict[str, Any]] = []
        for rate, tensors in by_rate.items():
            vectors = [tensor for tensor in tensors if tensor.ndim <= 1]  # norms and biases
            matrices = [tensor for tensor in tensors if tensor.ndim > 1]
            groups.append({"params": matrices, "peak_rate": rate, "weight_decay": settings.weight_decay})
            groups.append({"params": vectors, "peak_rate": rate, "weight_decay": 0.0})
        adam = {
            "lr": self._main_rate,
            "betas": (settings.adam_beta1, settings.adam_beta2),
            "eps": settings.adam_epsilon,
        }
        self.adam = other(groups) if other else _adam_class(settings.name)(groups, **adam)
        for tensor in self._tensors if settings.name == "adamw" and not other else ():
            # AdamW would make these after the first backward pass, and they would scatter the heap that it has left.
            self.adam.state[tensor] = {
                "step": tensor.new_zeros(()),
                **{key: torch.zeros_like(tensor) for key in MOMENTS},
            }
        self._schedule = _schedule(self.adam, settings, total_steps)
        # fp16 gradients underflow unless the loss is scaled up. GradScaler would judge each worker's slices alone.
        self._scales_loss, self._scale = scale_loss, FIRST_SCALE if scale_loss else 1.0
        self._skips = self._good_steps = 0

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self._scale if self._scales_loss else loss

    def step(self, step: int, before_update: Callable[[], None] = lambda: None) -> Metrics:
        """Apply and clear the gradients. Steps count from 1.

        `before_update` finds this worker's gradients on the model's parameters, not yet clipped, and may change them.
        """
        share = self._schedule(step - 1)
        for group in self.adam.param_groups:
            group["lr"] = group["peak_rate"] * share
        for gradient in self._weights.gradients().values():
            if self._scales_loss:
                gradient /= self._scale
        before_update()
        norm = self._sum_gradients()
        finite = math.isfinite(norm.item())
        before = self._weights.sample()
        if finite:
            if 0 < self._settings.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(self._tensors, self._settings.max_grad_norm, norm)
            self.adam.step()
            self._weights.refresh_model()
        if self._scales_loss:
            self._good_steps = (self._good_steps + 1) % STEPS_TO_DOUBLE if finite else 0
            self._scale *= 1 if self._good_steps else 2 if finite else 0.5
        self._weights.drop_gradients()
        self._count_skip(step, finite)
        return {
            "grad_norm": norm.item(),
            "learning_rate": self._main_rate * share,
            "weight_change": fmean(self._workers.gather((self._weights.sample() - before).abs().mean().item())),
            "skipped_step": int(not finite),
        }

    def _sum_gradients(self) -> Tensor:
        """Sum the gradients over the workers, and return their norm."""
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
        tensors = {
            # 8-bit AdamW counts steps in an int, and its tensors share their tables.
            f"{name}:{key}": torch.as_tensor(value).clone() if key == "step" or key.startswith("qmap") else value
            for name, tensor in self._weights.tensors.items()
            for key, value in self.adam.state.get(tensor, {}).items()
        }
        tensors["counters"] = torch.tensor([self._skips, self._scale, self._good_steps], dtype=torch.float64)

        def join(entry: str, values: Tensor) -> Tensor:
            return self._weights.joined(entry.rpartition(":")[0], values)

        write_tensors(folder / OPTIMIZER_FILE, tensors, self._workers, join if self._weights.sliced else None)

    def load(self, folder: Path) -> None:
        if not stored_parts(folder / OPTIMIZER_FILE):
            raise InputError(f"{folder} holds a model and no optimizer, so a run cannot resume from it")
        for entry, stored in read_tensors(folder / OPTIMIZER_FILE):
            if entry == "counters":
                skips, scale, good_steps = stored.tolist()
                self._skips, self._good_steps = int(skips), int(good_steps)
                self._scale = scale if self._scales_loss and (good_steps or scale != 1) else self._scale
                continue
            name, _, key = entry.rpartition(":")
            if name not in self._weights.tensors:  # of an idle adapter layer, which loading the model has left out
                continue
            tensor, value = self._weights.tensors[name], self._weights.own_part(name, stored)
            self.adam.state[tensor][key] = (
                value.to(tensor.device, copy=True) if value.is_floating_point() or value.ndim else value.item()
            )

    def _count_skip(self, step: int, finite: bool) -> None:
        if finite:
            self._skips = 0
            return
        log.warning(f"Step {step}: the gradient is not finite, so the update was skipped.")
        self._skips += self._scale <= 1
        if self._skips >= MAX_SKIPS:
            raise TrainingError(
                f"The gradient was not finite in {MAX_SKIPS} steps in a row. Lower optimizer.learning_rate, "
                'or try model.dtype = "float32".'
            )


def check_optimizer(settings: OptimizerSettings, total_steps: int) -> None:
    """Raise the InputError that `Optimizer` would, without a model."""
    _adam_class(settings.name)
    _schedule(torch.optim.SGD([torch.zeros(1)], settings.learning_rate or 1.0), settings, total_steps)


def _adam_class(name: str) -> Callable[..., torch.optim.Optimizer]:
    if name == "adamw":
        return partial(torch.optim.AdamW, fused=True)
    require_bitsandbytes("8-bit AdamW")
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit


def _schedule(adam: torch.optim.Optimizer, settings: OptimizerSettings, total_steps: int) -> Callable[[int], float]:
    """Steps already taken -> the share of the peak rate."""
    warmup = (
        int(settings.warmup_steps) if settings.warmup_steps >= 1 else math.ceil(total_steps * settings.warmup_steps)
    )
    name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
    try:
        return get_scheduler(name, adam, warmup, total_steps, settings.schedule_kwargs).lr_lambdas[0]
    except (TypeError, ValueError) as error:
        raise InputError(f"the arguments of the {settings.schedule} schedule: {first_line(error)}") from None
