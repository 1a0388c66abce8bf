"""Refuses a run whose training state cannot fit on the device, and names the settings with which it would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import combinations

import torch

from grouptune.backends.backend import Backend
from grouptune.core.errors import InputError
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.startup.footprint import FP32, ModelPlan, StatePlan, WeightCounts, count_weights, state_bytes
from grouptune.engine.startup.memory import STATE_SHARE
from grouptune.models.lora.adapters import lora_config
from grouptune.models.settings import AdapterSettings

SHARD_COUNTS = (2, 4, 8, 16, 32, 64)
RECIPE_WORDING = {
    "reference": "objective.beta = 0",
    "moments": 'optimizer.name = "adamw_8bit"',
    "adapter": "an [adapter] table, for LoRA",
    "dtype": 'model.dtype = "bfloat16"',
    "bits": 'model.quantization = "4bit"',
    "shards": "run.shard = true under torchrun, on {} such devices",
    "whole": "run.shard = false",
}


def require_fit(
    model: ModelPlan, state: StatePlan, backend: Backend, wording: Mapping[str, str] = RECIPE_WORDING
) -> None:
    """Raise InputError if the training state alone exceeds the device's memory. No weights are read.

    `state.shards` is the number of workers over which the run may shard. `wording` says how to ask for each remedy.
    """
    if (weights := count_weights(model)) is None:
        return
    needed, limit = _least_bytes(weights, state), backend.runtime.memory_limit()
    if needed <= limit:
        return
    parts = f"weights, gradients{', KL reference' * state.has_reference} and optimizer"
    remedies = [f"\n  {line}" for line in _remedies(model, weights, state, STATE_SHARE * limit, wording)]
    advice = "Any one of these lines would fit:" if remedies else "No setting would leave room; take a smaller model."
    raise InputError(
        f"model {model.name} does not fit: its {parts} need {_gigabytes(needed)} on each device, and "
        f"{backend.device} has {_gigabytes(limit)} to give. {advice}{''.join(remedies)}"
    )


def _least_bytes(weights: WeightCounts, state: StatePlan) -> int:
    whole = state_bytes(weights, replace(state, shards=1))
    return min(whole, state_bytes(weights, state)) if _can_shard(weights, state) else whole


def _can_shard(weights: WeightCounts, state: StatePlan) -> bool:
    return not weights.quantised_bytes and state.optimizer.name == "adamw"


def _remedies(
    model: ModelPlan, weights: WeightCounts, state: StatePlan, room: float, wording: Mapping[str, str]
) -> Iterator[str]:
    """Yield a line for each smallest set of changes to the settings that brings the state within `room` bytes."""
    is_open = {
        "reference": state.has_reference and not state.needs_reference,
        "moments": state.optimizer.name == "adamw",
        "adapter": not weights.has_adapter,
        "dtype": state.dtype.itemsize == FP32,
        "bits": not weights.quantised_bytes,
        "shards": True,
    }

    @cache
    def counted(adds_adapter: bool, rounds: bool) -> WeightCounts | None:
        adapter = lora_config(AdapterSettings()) if adds_adapter else model.adapter
        return count_weights(replace(model, adapter=adapter, bits=4 if rounds else model.bits))

    found: list[set[str]] = []
    options = [name for name in is_open if is_open[name]]
    for changes in (chosen for size in range(len(options)) for chosen in combinations(options, size + 1)):
        changed = counted("adapter" in changes, "bits" in changes)
        if not changed or (changed.quantised_bytes and not changed.has_adapter):
            continue
        if any(smaller <= set(changes) for smaller in found):
            continue
        plan = replace(
            state,
            has_reference=state.has_reference and "reference" not in changes,
            optimizer=OptimizerSettings(name="adamw_8bit") if "moments" in changes else state.optimizer,
            dtype=torch.bfloat16 if "dtype" in changes else state.dtype,
        )
        counts = [count for count in SHARD_COUNTS if count >= state.shards] if "shards" in changes else [state.shards]
        for shards in counts:
            if (needed := _least_bytes(changed, replace(plan, shards=shards))) <= room:
                found.append(set(changes))
                named = [*changes, *["whole"] * (state.shards > 1 and not _can_shard(changed, plan))]
                yield f"{' and '.join(wording[name].format(shards) for name in named)} ({_gigabytes(needed)})"
                break


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
