"""Builds the PyTorch optimizers that an [optimizer] table names."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouptune.core.errors import InputError, first_line, suggestion
from grouptune.engine.settings import OptimizerSettings
from grouptune.models.lora.adapters import require_bitsandbytes

UNUSABLE = {
    "lbfgs": "evaluates the loss many times in a step, and a step here has one gradient",
    "sparseadam": "takes only sparse gradients, and a language model's are dense",
}
CLASSES: dict[str, Any] = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and torch.optim.Optimizer in inspect.getmro(kind)[1:]
}


def build_optimizers(
    settings: OptimizerSettings, tensors: Mapping[str, Tensor], rates: Mapping[str, float], embeddings: Collection[str]
) -> list[torch.optim.Optimizer]:
    """Build the optimizers for named tensors. There is one, except that Muon gets AdamW for what it cannot train.

    `rates` gives some tensors, by name, their own peak rate. Each group of parameters holds its "peak_rate".
    """
    shares = [(settings, list(tensors))]
    if settings.name == "muon":
        hidden = dict.fromkeys(name for name, tensor in tensors.items() if tensor.ndim == 2 and name not in embeddings)
        adamw = settings.model_copy(update={"name": "adamw", "kwargs": {}})
        shares = [(settings, list(hidden)), (adamw, [name for name in tensors if name not in hidden])]
    optimizers = []
    for own, names in shares:
        by_rate: dict[float, list[Tensor]] = {}
        for name in names:
            by_rate.setdefault(rates.get(name, settings.learning_rate), []).append(tensors[name])
        groups = [
            group | {"peak_rate": rate}
            for rate, members in by_rate.items()
            for group in decay_groups(members, settings.weight_decay)
        ]
        optimizers += [_build(own, groups, settings.learning_rate or max(by_rate))] if groups else []
    return optimizers


def decay_groups(tensors: Iterable[Tensor], weight_decay: float) -> list[dict[str, Any]]:
    """Split parameters into an optimizer's groups: matrices with weight decay, and norms and biases without."""
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (weight_decay, 0.0)]
    for tensor in tensors:
        groups[tensor.ndim <= 1]["params"].append(tensor)
    return [group for group in groups if group["params"]]


def _build(settings: OptimizerSettings, groups: list[dict[str, Any]], rate: float) -> torch.optim.Optimizer:
    kind = _optimizer_class(settings.name)
    accepted = inspect.signature(kind).parameters
    if settings.weight_decay and "weight_decay" not in accepted:
        raise InputError(f"optimizer.weight_decay: {settings.name} has no weight decay")
    if settings.kwargs.keys() & {"lr", "weight_decay"}:
        raise InputError("optimizer.kwargs: give the rate and the decay as learning_rate and weight_decay")
    adam = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    try:
        optimizer = kind(groups, lr=rate, **(adam if "betas" in accepted else {}) | settings.kwargs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"optimizer.kwargs of {settings.name}: {first_line(error)}") from None
    if settings.name == "adamw" and not settings.kwargs:
        # AdamW would allocate these after the first backward pass, where they would fragment the heap.
        for tensor in (tensor for group in groups for tensor in group["params"]):
            moments = {key: torch.zeros_like(tensor) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[tensor] = {"step": tensor.new_zeros(()), **moments}
    return optimizer


def _optimizer_class(name: str) -> Callable[..., torch.optim.Optimizer]:
    if name == "adamw_8bit":
        require_bitsandbytes("8-bit AdamW")
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit
    if name in UNUSABLE:
        raise InputError(f"optimizer.name: {name} {UNUSABLE[name]}")
    if name not in CLASSES:
        known = [*(CLASSES.keys() - UNUSABLE.keys()), "adamw_8bit"]
        raise InputError(f"optimizer.name: torch.optim has no {name!r}. {suggestion(name, known)}")
    defaults: dict[str, Any] = {"adamw": {"fused": True}, "muon": {"adjust_lr_fn": "match_rms_adamw"}}
    return partial(CLASSES[name], **defaults.get(name, {}))
