"""A recipe's starting model, whole on each worker or sharded over them."""

from typing import Any

import torch
from transformers import set_seed

from grouptune.backends.choice import choose_backend, choose_device
from grouptune.backends.protocol import Backend
from grouptune.core.errors import InputError
from grouptune.engine.learner import Learner
from grouptune.engine.startup.fit import require_fit
from grouptune.engine.startup.footprint import ModelPlan, StatePlan, require_fitting_adapter
from grouptune.engine.startup.memory import fits_unsharded
from grouptune.models.loading.classifiers import with_trained_head
from grouptune.models.loading.pretrained import load_model
from grouptune.models.lora.adapters import Model, is_quantised, lora_config, unwrap_model
from grouptune.models.vision.families import tower_parameters
from grouptune.models.vision.parts import Part, parameters_of, peak_rates
from grouptune.recipe.settings import Recipe
from grouptune.runs.folder import model_source
from grouptune.training.job import Job


def check_start(job: Job) -> None:
    """Raise the InputError that `starting_learner` would, as far as that can be known without reading any weights."""
    _fitting_plan(job)
    require_fitting_adapter(_model_plan(job.recipe))


def _fitting_plan(job: Job) -> tuple[Backend, StatePlan]:
    """The job's backend and training state. Raises InputError if that state cannot fit on the device."""
    recipe, method = job.recipe, job.method
    backend = choose_backend(choose_device(recipe.model.device), recipe.model.dtype)
    shards = job.workers.count if recipe.run.shard else 1
    state = StatePlan(
        backend.dtype,
        recipe.optimizer.name,
        method.uses_reference,
        method.uses_sampler,
        shards,
        not recipe.uses_rewards,
    )
    job.workers.run_on_all(lambda: require_fit(_model_plan(recipe), state, backend, "recipe"))
    return backend, state


def starting_learner(job: Job, token_budget: int | None = None) -> Learner:
    recipe, (backend, state) = job.recipe, _fitting_plan(job)
    if state.shards > 1:
        model = _starting_model(recipe, None)  # which reads next to nothing
        network = unwrap_model(model)
        can_shard = not is_quantised(network) and recipe.optimizer.name == "adamw"
        if recipe.run.shard is True and not can_shard:
            raise InputError("run.shard does not work with quantised weights or adamw_8bit")
        fits = all(job.workers.gather(fits_unsharded(network, backend, state)))
        if recipe.run.shard is True or (can_shard and not fits):
            return Learner(job, model, token_budget, shard=True)
        del model, network
    return Learner(job, _starting_model(recipe, choose_device(recipe.model.device)), token_budget)


def head_options(recipe: Recipe) -> dict[str, Any]:
    """The arguments of `load_model` that give the head which the recipe's method trains."""
    return {"num_labels": 1} if recipe.method == "reward" else {}


def _model_plan(recipe: Recipe) -> ModelPlan:
    adapter = lora_config(recipe.adapter) if recipe.adapter else None
    frozen = set(Part) - peak_rates(recipe).keys()
    return ModelPlan(
        model_source(recipe.model.name),
        with_trained_head(adapter) if adapter and recipe.method == "reward" else adapter,
        4 if recipe.model.quantization else None,
        frozen >= {Part.ENCODER, Part.CONNECTOR},
        {"trust_remote_code": recipe.model.trust_remote_code, "revision": recipe.model.revision},
        frozen,
    )


def _starting_model(recipe: Recipe, device: torch.device | None) -> Model:
    set_seed(recipe.seed % 2**32)  # for a new adapter's weights
    plan = _model_plan(recipe)
    model = load_model(
        plan.name, recipe.model, device, plan.adapter, plan.freezes_tower, **plan.options, **head_options(recipe)
    )
    network = unwrap_model(model)
    for parameter in parameters_of(network, plan.frozen_parts).values():
        parameter.requires_grad_(False)
    if recipe.optimizer.connector_learning_rate:
        connector = parameters_of(network, [Part.CONNECTOR]).values()
        if not any(parameter.requires_grad for parameter in connector):
            cause = "the adapter has no layer in the connector" if connector else "the model has no known connector"
            raise InputError(f"optimizer.connector_learning_rate is set, but {cause}")
    tower = tower_parameters(network)
    if tower and not plan.freezes_tower and not any(parameter.requires_grad for parameter in tower):
        raise InputError('images.tower is "trained", but the adapter has no layer in the tower')
    return model
