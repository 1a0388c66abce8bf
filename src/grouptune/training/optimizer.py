"""AdamW on the master weights, with the schedule, clipping, loss scaling and a guard against NaN."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import get_scheduler

from grouptune.errors import TrainingError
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
        self._adam = torch.optim.AdamW(
            groups,
            lr=settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
        self._schedule = get_scheduler(name, self._adam, settings.warmup_steps, total_steps).lr_lambdas[0]
        # fp16 gradients underflow unless the loss is scaled up.
        self._scaler = torch.amp.GradScaler(self._tensors[0].device.type, init_scale=2.0**12, enabled=scale_loss)
        self._skips = 0

    def scale(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def step(self, step: int) -> Metrics:
        """Apply and clear the gradients. Steps count from 1."""
        rate = self._settings.learning_rate * self._schedule(step - 1)
        for group in self._adam.param_groups:
            group["lr"] = rate
        for tensor in self._tensors:
            if tensor.grad is None:  # AdamW would leave it out, and its momentum must still act
                tensor.grad = torch.zeros_like(tensor)
        self._scaler.scale(self._tensors[0].new_zeros(()))  # the scaler starts lazily, and a step may have no loss
        self._scaler.unscale_(self._adam)

        norm = torch.nn.utils.get_total_norm([tensor.grad for tensor in self._tensors if tensor.grad is not None])
        finite = math.isfinite(norm.item())
        before = self._weights.sample()
        if finite:
            if 0 < self._settings.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(self._tensors, self._settings.max_grad_norm, norm)
            self._adam.step()
            self._weights.refresh_model()
        self._scaler.update()
        self._adam.zero_grad()
        self._count_skip(step, finite)
        return {
            "grad_norm": norm.item(),
            "learning_rate": rate,
            "weight_change": (self._weights.sample() - before).abs().mean().item(),
            "skipped_step": int(not finite),
        }

    def save(self, folder: Path) -> None:
        tensors = {
            f"{name}:{key}": value
            for name, tensor in self._weights.tensors.items()
            for key, value in self._adam.state.get(tensor, {}).items()
        }
        scaler = self._scaler.state_dict()
        counters = [self._skips, scaler.get("scale", 1.0), scaler.get("_growth_tracker", 0)]
        save_file({**tensors, "counters": torch.tensor(counters, dtype=torch.float64)}, folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        tensors = load_file(folder / OPTIMIZER_FILE)
        skips, scale, growth = tensors.pop("counters").tolist()
        self._skips = int(skips)
        self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(growth)})
        for entry, value in tensors.items():
            name, _, key = entry.rpartition(":")
            tensor = self._weights.tensors[name]
            self._adam.state[tensor][key] = value.to(tensor.device, copy=True)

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
