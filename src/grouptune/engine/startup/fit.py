"""Refuses a run whose training state cannot fit on the device, and names the settings with which it would."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import torch

from grouptune.backends.backend import Backend
from grouptune.core.errors import InputError
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.startup.footprint import StatePlan, WeightCounts, count_weights, state_bytes
from grouptune.engine.startup.memory import STATE_SHARE
from grouptune.models.lora.adapters import lora_config
from grouptune.models.settings import AdapterSettings

SHARD_COUNTS = (2, 4, 8, 16, 32, 64)
RECIPE_WORDING = {
    "reference": "objective.beta = 0",
    "moments": 'optimizer.name = "adamw_8bit"',
    "adapter": "an [adapter] table, for LoRA",
    "dtype": 'model.dtype = "bfloat16"',
    "int8": 'model.quantization = "int8"',
    "4bit": 'model.quantization = "4bit"',
    "shards": "run.shard = true under torchrun, on {} such devices",
    "whole": "run.shard = false",
}


def require_fit(plan: StatePlan, backend: Backend, wording: Mapping[str, str] = RECIPE_WORDING) -> None:
    """Raise InputError if the training state alone exceeds the device's memory. No weights are read.

    `plan.shards` is the number of workers over which the run may shard. `wording` has the remedies to offer.
    """
    if (weights := _counts_if_known(plan)) is None:
        return
    needed, limit = _least_bytes(weights, plan), backend.runtime.memory_limit()
    if needed <= limit:
        return
    parts = f"weights, gradients{', KL reference' * plan.has_reference} and optimizer"
    remedies = [f"\n  {line}" for line in _remedies(plan, weights, STATE_SHARE * limit, wording)]
    advice = "Any one of these lines would fit:" if remedies else "No setting would leave room; take a smaller model."
    raise InputError(
        f"model {plan.name} does not fit: its {parts} need {_gigabytes(needed)} on each device, and "
        f"{backend.device} has {_gigabytes(limit)} to give. {advice}{''.join(remedies)}"
    )


def _counts_if_known(plan: StatePlan) -> WeightCounts | None:
    with suppress(Exception):  # loading says what is wrong, if anything is
        return count_weights(plan)
    return None


def _least_bytes(weights: WeightCounts, plan: StatePlan) -> int:
    shard_counts = (1, plan.shards) if _can_shard(weights, plan) else (1,)
    return min(state_bytes(weights, replace(plan, shards=shards)) for shards in shard_counts)


def _can_shard(weights: WeightCounts, plan: StatePlan) -> bool:
    return not weights.quantised_bytes and plan.optimizer.name == "adamw"


def _remedies(plan: StatePlan, weights: WeightCounts, room: float, wording: Mapping[str, str]) -> Iterator[str]:
    """Yield a line for each smallest set of changes to the settings that brings the state within `room` bytes."""
    # A change that makes no difference is in no smallest set.
    changes: dict[str, dict[str, Any]] = {
        "reference": {"has_reference": plan.needs_reference},
        "moments": {"optimizer": OptimizerSettings(name="adamw_8bit")} if plan.optimizer.name == "adamw" else {},
        "adapter": {} if weights.has_adapter else {"adapter": lora_config(AdapterSettings())},
        "dtype": {"dtype": torch.bfloat16},
        "int8": {} if weights.quantised_bytes else {"bits": 8},
        "4bit": {} if weights.quantised_bytes else {"bits": 4},
        "shards": {},
    }

    def changed(names: Iterable[str]) -> StatePlan:
        return replace(plan, **{key: value for name in names for key, value in changes[name].items()})

    counted = cache(lambda names: _counts_if_known(changed(names)))
    found: list[set[str]] = []
    offered = [name for name in changes if name in wording]
    for names in (chosen for size in range(len(offered)) for chosen in combinations(offered, size + 1)):
        own, counts = changed(names), counted(frozenset(names) & {"adapter", "int8", "4bit"})
        if not counts or (counts.quantised_bytes and not counts.has_adapter) or any(few <= {*names} for few in found):
            continue
        for shards in [count for count in SHARD_COUNTS if count >= plan.shards] if "shards" in names else [plan.shards]:
            if (needed := _least_bytes(counts, replace(own, shards=shards))) <= room:
                found.append(set(names))
                named = [*names, *["whole"] * (plan.shards > 1 and not _can_shard(counts, own))]
                yield f"{' and '.join(wording[name].format(shards) for name in named)} ({_gigabytes(needed)})"
                break


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
