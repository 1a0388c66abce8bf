"""Gets a plan's model ready, whole on each worker or sharded over them, and starts an engine on it."""

from dataclasses import replace

import torch
from transformers import set_seed

from grouptune.backends.backend import Backend
from grouptune.backends.choice import choose_backend, choose_device
from grouptune.core.errors import InputError
from grouptune.engine.engine import TokenEngine
from grouptune.engine.plan import EnginePlan
from grouptune.engine.startup.fit import require_fit
from grouptune.engine.startup.footprint import StatePlan, WeightCounts, count_weights, state_bytes
from grouptune.engine.startup.memory import STATE_SHARE
from grouptune.models.loading.loaded import disable_stock_checkpointing, take_over
from grouptune.models.loading.pretrained import load_model
from grouptune.models.loading.sources import Source
from grouptune.models.lora.adapters import Model, is_quantised, unwrap_model
from grouptune.models.vision.families import tower_parameters
from grouptune.models.vision.parts import Part, freeze_parts, parameters_of


def check_start(plan: EnginePlan) -> None:
    """Raise InputError if the model cannot fit or take its adapter, as far as that shows without reading weights."""
    _, state = _fitting_state(plan)
    if state.adapter and not Source.of(state.name, state.options).base():
        try:
            count_weights(state)
        except Exception as error:
            if isinstance(error, InputError):  # loading reports any other
                raise


def load_engine(plan: EnginePlan) -> TokenEngine:
    """Load the plan's model for training, and start an engine on it. It is sharded if it must be, or if asked."""
    backend, state = _fitting_state(plan)
    if state.shards > 1:
        model = _with_frozen_parts(plan, _load(plan, None))  # memory-mapped, so this is cheap
        can_shard = not is_quantised(model) and plan.optimizer.name == "adamw"
        if plan.shard and not can_shard:
            raise InputError("run.shard does not work with quantised weights, or with another optimizer than adamw")
        whole = state_bytes(WeightCounts.of(unwrap_model(model)), replace(state, shards=1))
        fits = all(plan.workers.gather(whole <= STATE_SHARE * backend.runtime.total_memory()))
        if plan.shard or (can_shard and not fits):
            return TokenEngine(plan, model, shard=True)
        del model
    return TokenEngine(plan, _with_frozen_parts(plan, _load(plan, backend.device)))


def load_frozen_engine(plan: EnginePlan) -> TokenEngine:
    """Start an engine on the plan's model, only to sample from it and to score with it."""
    model = _load(replace(plan, adapter=None), choose_device(plan.model.device))
    return TokenEngine(plan, model.requires_grad_(False))


def engine_on(plan: EnginePlan, model: Model) -> TokenEngine:
    """Start an engine on a model that the user has loaded, moving it only if the plan names another type of device."""
    set_seed(plan.seed % 2**32)  # for a new adapter's weights
    state, stays = plan.state(), plan.model.device == model.device.type
    disable_stock_checkpointing(model)
    device = model.device if stays else choose_device(plan.model.device)
    return TokenEngine(plan, _with_frozen_parts(plan, take_over(model, device, state.adapter, state.freezes_tower)))


def _fitting_state(plan: EnginePlan) -> tuple[Backend, StatePlan]:
    """Return the plan's backend and training state, or raise InputError if that state cannot fit on the device."""
    backend = choose_backend(choose_device(plan.model.device), plan.model.dtype)
    state = plan.state(backend.dtype, may_shard=plan.shard is not False)
    plan.workers.run_on_all(lambda: require_fit(state, backend))
    return backend, state


def _load(plan: EnginePlan, device: torch.device | None) -> Model:
    set_seed(plan.seed % 2**32)  # for a new adapter's weights, or a classifier's head
    state, head = plan.state(), {"num_labels": 1} if plan.is_classifier else {}
    return load_model(state.name, plan.model, device, state.adapter, state.freezes_tower, **state.options, **head)


def _with_frozen_parts(plan: EnginePlan, model: Model) -> Model:
    """Freeze the parts of the model that have no learning rate. Raise InputError if another has nothing to train."""
    network, state = unwrap_model(model), plan.state()
    freeze_parts(network, state.frozen_parts)
    if plan.optimizer.connector_learning_rate:
        connector = parameters_of(network, [Part.CONNECTOR]).values()
        if not any(parameter.requires_grad for parameter in connector):
            cause = "the adapter has no layer in the connector" if connector else "the model has no known connector"
            raise InputError(f"optimizer.connector_learning_rate is set, but {cause}")
    tower = tower_parameters(network)
    if tower and not state.freezes_tower and not any(parameter.requires_grad for parameter in tower):
        raise InputError('images.tower is "trained", but the tower is frozen, or the adapter has no layer in the tower')
    return model
