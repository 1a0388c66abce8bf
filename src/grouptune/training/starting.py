"""A recipe's starting model, whole on each worker or sharded over them."""

import torch
from transformers import set_seed

from grouptune.backends.choice import choose_backend, choose_device
from grouptune.errors import InputError
from grouptune.models.adapters import Model, is_quantised, lora_config, unwrap_model
from grouptune.models.loading import ModelInfo, load_info, load_model
from grouptune.models.vision.families import tower_parameters
from grouptune.recipe.settings import Recipe
from grouptune.runs.folder import model_source
from grouptune.training.job import Job
from grouptune.training.learner import Learner
from grouptune.training.memory import fits_unsharded


def model_info(recipe: Recipe, name: str | None = None) -> ModelInfo:
    model = recipe.model
    return load_info(
        name or model_source(model.name), model.chat_template, recipe.images.processor, model.trust_remote_code
    )


def starting_learner(job: Job, token_budget: int | None = None) -> Learner:
    recipe, device = job.recipe, choose_device()
    if job.workers.count > 1 and recipe.run.shard:
        model = _starting_model(recipe, None)  # which reads next to nothing
        network = unwrap_model(model)
        can_shard = not is_quantised(network) and recipe.optimizer.name == "adamw"
        if recipe.run.shard is True and not can_shard:
            raise InputError("run.shard does not work with quantised weights or adamw_8bit")
        backend = choose_backend(device, recipe.model.dtype)
        fits = all(job.workers.gather(fits_unsharded(network, backend, job.method.uses_reference)))
        if recipe.run.shard is True or (can_shard and not fits):
            return Learner(job, model, token_budget, shard=True)
        del model, network
    return Learner(job, _starting_model(recipe, device), token_budget)


def _starting_model(recipe: Recipe, device: torch.device | None) -> Model:
    set_seed(recipe.seed % 2**32)  # for a new adapter's weights
    adapter = lora_config(recipe.adapter) if recipe.adapter else None
    frozen = recipe.images.tower == "frozen"
    model = load_model(model_source(recipe.model.name), recipe.model, device, adapter, frozen)
    if not frozen and (tower := tower_parameters(unwrap_model(model))) and not any(p.requires_grad for p in tower):
        raise InputError('images.tower is "trained", but the adapter has no layer in the tower')
    return model
