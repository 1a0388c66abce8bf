"""AdamW on the master weights, with the schedule, clipping, loss scaling and a guard against NaN."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import get_scheduler

from grouptune.errors import InputError, TrainingError, first_line
from grouptune.model.adapters import require_bitsandbytes
from grouptune.model.weights import MasterWeights
from grouptune.recipe.settings import OptimizerSettings
from grouptune.runlog.state import Metrics

log = logging.getLogger(__name__)

MAX_SKIPS = 5  # in a row, beyond those that the loss scale explains
OPTIMIZER_FILE = "optimizer.safetensors"


class Optimizer:
    def __init__(self, weights: MasterWeights, settings: OptimizerSettings, total_steps: int, scale_loss: bool):
        self._weights, self._settings = weights, settings
        self._tensors = list(weights.tensors.values())
        groups: list[dict[str, Any]] = [
            {"params": [tensor for tensor in self._tensors if tensor.ndim > 1]},
            {"params": [tensor for tensor in self._tensors if tensor.ndim <= 1], "weight_decay": 0.0},  # norms, biases
        ]
        self.adam = _adam_class(settings.name)(
            groups,
            lr=settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
        )
        self._schedule = _schedule(self.adam, settings, total_steps)
        # fp16 gradients underflow unless the loss is scaled up.
        self._scaler = torch.amp.GradScaler(self._tensors[0].device.type, init_scale=2.0**12, enabled=scale_loss)
        self._skips = 0

    def scale(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def step(self, step: int) -> Metrics:
        """Apply and clear the gradients. Steps count from 1."""
        rate = self._settings.learning_rate * self._schedule(step - 1)
        for group in self.adam.param_groups:
            group["lr"] = rate
        for tensor in self._tensors:
            if tensor.grad is None:  # AdamW would leave it out, and its momentum must still act
                tensor.grad = torch.zeros_like(tensor)
        self._scaler.scale(self._tensors[0].new_zeros(()))  # the scaler starts lazily, and a step may have no loss
        self._scaler.unscale_(self.adam)

        norm = torch.nn.utils.get_total_norm([tensor.grad for tensor in self._tensors if tensor.grad is not None])
        finite = math.isfinite(norm.item())
        before = self._weights.sample()
        if finite:
            if 0 < self._settings.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(self._tensors, self._settings.max_grad_norm, norm)
            self.adam.step()
            self._weights.refresh_model()
        self._scaler.update()
        self.adam.zero_grad()
        self._count_skip(step, finite)
        return {
            "grad_norm": norm.item(),
            "learning_rate": rate,
            "weight_change": (self._weights.sample() - before).abs().mean().item(),
            "skipped_step": int(not finite),
        }

    def save(self, folder: Path) -> None:
        tensors = {
            # 8-bit AdamW counts steps in an int, and its tensors share their tables.
            f"{name}:{key}": torch.as_tensor(value).clone() if key == "step" or key.startswith("qmap") else value
            for name, tensor in self._weights.tensors.items()
            for key, value in self.adam.state.get(tensor, {}).items()
        }
        scaler = self._scaler.state_dict()
        counters = [self._skips, scaler.get("scale", 1.0), scaler.get("_growth_tracker", 0)]
        save_file({**tensors, "counters": torch.tensor(counters, dtype=torch.float64)}, folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        if not (folder / OPTIMIZER_FILE).is_file():
            raise InputError(f"{folder} holds a model and no optimizer, so a run cannot resume from it")
        tensors = load_file(folder / OPTIMIZER_FILE)
        skips, scale, growth = tensors.pop("counters").tolist()
        self._skips = int(skips)
        self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(growth)})
        for entry, value in tensors.items():
            name, _, key = entry.rpartition(":")
            tensor = self._weights.tensors[name]
            self.adam.state[tensor][key] = (
                value.to(tensor.device, copy=True) if value.is_floating_point() or value.ndim else value.item()
            )

    def _count_skip(self, step: int, finite: bool) -> None:
        if finite:
            self._skips = 0
            return
        log.warning(f"Step {step}: the gradient is not finite, so the update was skipped.")
        self._skips += self._scaler.get_scale() <= 1
        if self._skips >= MAX_SKIPS:
            raise TrainingError(
                f"The gradient was not finite in {MAX_SKIPS} steps in a row. Lower optimizer.learning_rate, "
                'or try model.dtype = "float32".'
            )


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
