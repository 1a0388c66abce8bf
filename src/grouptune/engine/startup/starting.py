"""Loads a plan's model by its name, whole on each worker or sharded over them, and starts an engine on it."""

from typing import Any

import torch
from transformers import set_seed

from grouptune.backends.backend import Backend
from grouptune.backends.choice import choose_backend, choose_device
from grouptune.core.errors import InputError
from grouptune.engine.engine import TokenEngine
from grouptune.engine.plan import EnginePlan
from grouptune.engine.startup.fit import require_fit
from grouptune.engine.startup.footprint import ModelPlan, StatePlan, require_fitting_adapter
from grouptune.engine.startup.memory import fits_unsharded
from grouptune.models.loading.classifiers import with_trained_head
from grouptune.models.loading.pretrained import load_model
from grouptune.models.lora.adapters import Model, is_quantised, lora_config, unwrap_model
from grouptune.models.vision.families import tower_parameters
from grouptune.models.vision.parts import Part, parameters_of


def check_start(plan: EnginePlan) -> None:
    """Raise InputError if the model cannot fit or take its adapter, as far as that shows without reading weights."""
    _fitting_state(plan)
    require_fitting_adapter(_model_plan(plan))


def load_engine(plan: EnginePlan) -> TokenEngine:
    """Load the plan's model for training, and start an engine on it. It is sharded if it must be, or if asked."""
    backend, state = _fitting_state(plan)
    if state.shards > 1:
        model = _starting_model(plan, None)  # which reads next to nothing
        network = unwrap_model(model)
        can_shard = not is_quantised(network) and plan.optimizer.name == "adamw"
        if plan.shard and not can_shard:
            raise InputError("run.shard does not work with quantised weights, or with another optimizer than adamw")
        fits = all(plan.workers.gather(fits_unsharded(network, backend, state)))
        if plan.shard or (can_shard and not fits):
            return TokenEngine(plan, model, shard=True)
        del model, network
    return TokenEngine(plan, _starting_model(plan, backend.device))


def load_frozen_engine(plan: EnginePlan) -> TokenEngine:
    """Start an engine on the plan's model, only to sample from it and to score with it."""
    settings = plan.model
    options = {"revision": settings.revision, **_head_options(plan)}
    model = load_model(settings.name, settings, choose_device(settings.device), freeze_tower=True, **options)
    return TokenEngine(plan, model.requires_grad_(False))


def _fitting_state(plan: EnginePlan) -> tuple[Backend, StatePlan]:
    """Return the plan's backend and training state, or raise InputError if that state cannot fit on the device."""
    backend = choose_backend(choose_device(plan.model.device), plan.model.dtype)
    state = StatePlan.of(plan, backend.dtype, 1 if plan.shard is False else plan.workers.count)
    plan.workers.run_on_all(lambda: require_fit(_model_plan(plan), state, backend))
    return backend, state


def _head_options(plan: EnginePlan) -> dict[str, Any]:
    return {"num_labels": 1} if plan.is_classifier else {}


def _model_plan(plan: EnginePlan) -> ModelPlan:
    adapter = lora_config(plan.adapter) if plan.adapter else None
    frozen = set(Part) - plan.peak_rates.keys()
    return ModelPlan(
        plan.model.name,
        with_trained_head(adapter) if adapter and plan.is_classifier else adapter,
        4 if plan.model.quantization else None,
        frozen >= {Part.ENCODER, Part.CONNECTOR},
        {"trust_remote_code": plan.model.trust_remote_code, "revision": plan.model.revision},
        frozen,
    )


def _starting_model(plan: EnginePlan, device: torch.device | None) -> Model:
    set_seed(plan.seed % 2**32)  # for a new adapter's weights
    own = _model_plan(plan)
    model = load_model(
        own.name, plan.model, device, own.adapter, own.freezes_tower, **own.options, **_head_options(plan)
    )
    network = unwrap_model(model)
    for parameter in parameters_of(network, own.frozen_parts).values():
        parameter.requires_grad_(False)
    if plan.optimizer.connector_learning_rate:
        connector = parameters_of(network, [Part.CONNECTOR]).values()
        if not any(parameter.requires_grad for parameter in connector):
            cause = "the adapter has no layer in the connector" if connector else "the model has no known connector"
            raise InputError(f"optimizer.connector_learning_rate is set, but {cause}")
    tower = tower_parameters(network)
    if tower and not own.freezes_tower and not any(parameter.requires_grad for parameter in tower):
        raise InputError('images.tower is "trained", but the adapter has no layer in the tower')
    return model
