"""Chooses the backend, scorer and sampler for a model. This is the only place that asks which ones they are."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from grouptune.backends.backend import reference_backend
from grouptune.backends.budget import Budget
from grouptune.backends.choice import choose_backend, choose_device
from grouptune.backends.protocol import FastPath
from grouptune.core.errors import InputError, first_line
from grouptune.engine.executor import FILLER, Executor
from grouptune.engine.parallel.shards import ShardedWeights
from grouptune.engine.plan import EnginePlan
from grouptune.engine.sampling.generate import Batching, GenerateSampler
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.sampling.tree_sampler import TreeSampler
from grouptune.engine.scoring.scorers import PaddedScorer, Scorer, TreeScorer
from grouptune.engine.startup.memory import activation_bytes, ample_tokens, can_merge, choose_token_budget, spare_memory
from grouptune.engine.startup.probe import probe
from grouptune.engine.startup.timed_paths import timed_backend
from grouptune.engine.startup.verification import safe_batching, verified_backend
from grouptune.models.head import Head
from grouptune.models.loading.pretrained import load_model
from grouptune.models.lora.adapters import has_virtual_tokens, is_quantised, leading_virtual_tokens, unwrap_model
from grouptune.models.policy import Policy, transformer_blocks
from grouptune.models.settings import ModelSettings
from grouptune.models.tree_model import TreeModel
from grouptune.models.vision.families import SHARING_FAMILIES, takes_images
from grouptune.models.vision.inputs import Vision
from grouptune.models.weights import MasterWeights

log = logging.getLogger(__name__)

# Makes a policy's scorer and sampler. Given a budget, they may keep that many activations between them.
Path = Callable[[Policy, Budget | None], tuple[Scorer, Sampler]]


def tree_path(policy: Policy, activation_budget: Budget | None) -> tuple[Scorer, Sampler]:
    """Make the scorer and the sampler that compute each distinct token once, on a prefix tree."""
    model = TreeModel(policy, activation_budget)
    return TreeScorer(model), TreeSampler(model)


def padded_path(batching: Batching, policy: Policy, _: Budget | None) -> tuple[Scorer, Sampler]:
    """Make the scorer and the sampler for a model that cannot share tokens, and so reads padded rows."""
    return PaddedScorer(policy), GenerateSampler(policy, batching)


def assemble(plan: EnginePlan, model: PreTrainedModel, shard: bool) -> Executor:
    """Build a model's Executor: test the model, cast or shard it, verify the fast paths, and size the micro-batches."""
    workers, is_checkpointed = plan.workers, plan.activation_checkpointing
    if is_checkpointed and has_virtual_tokens(model) and not leading_virtual_tokens(model):
        log.warning("Activation checkpointing is off: with prefix tuning, a block's second run would see its first.")
        is_checkpointed = False
    keeps_activations = not is_checkpointed and not shard  # both say that memory is short
    backend = choose_backend(choose_device(plan.model.device) if shard else model.device, plan.model.dtype)
    # A model that will be sharded is still on the CPU.
    plain = reference_backend(model.device, backend.dtype) if shard else backend.with_fast_paths(())
    state = plan.state(backend.dtype, shard)
    if plan.has_images and not takes_images(model.config):
        raise InputError(f"adapter {plan.model.name}: it was made for the model without its vision tower")
    has_images = plan.has_images or (plan.images.expected and takes_images(model.config))
    vision = None
    if plan.info.processor and (has_images or model.config.model_type in SHARING_FAMILIES):
        graph_bytes = spare_memory(model, plain, state) // 3 if keeps_activations else 0
        vision = Vision(model, plan.info.processor, plain, plan.images.cache_gb * 1e9, graph_bytes)
    blocks = transformer_blocks(model) if is_checkpointed else ()
    policy, shares = probe(Policy(model, plain, Head.of(model, plan.vocabulary), vision, blocks))
    if plan.model.fp32_head:
        if type(model.get_output_embeddings()) is not torch.nn.Linear:
            raise InputError("fp32_head (cast_lm_head_to_fp32 in a script) needs an output head with no adapter on it")
        policy = replace(policy, head=replace(policy.head, in_fp32=True))
    path: Path = tree_path
    if not shares:
        if shard and has_images:  # workers would run different layers
            raise InputError("a model that reads images on the padded path cannot be sharded; set run.shard = false")
        if shard and not policy.takes_batches:  # workers would make different numbers of passes
            raise InputError("a model that must read each text alone cannot be sharded; set run.shard = false")
        path = partial(padded_path, safe_batching(policy) if plan.samples else Batching.SINGLE)

    weights = ShardedWeights(model, backend.device, backend.dtype) if shard else MasterWeights(model, backend.dtype)
    try:
        with weights.gathered():  # sharded layers cannot be left in the middle of a pass, as a failed trial would
            _require_precision(path(policy.on(backend.with_fast_paths(())), None)[0])
            if not (shares and plan.samples and can_merge(model, backend, state)):
                backend = backend.with_fast_paths(set(backend.fast_paths) - {FastPath.MERGING})
            for trial in (verified_backend, timed_backend) if shares else (verified_backend,):
                backend = trial(backend, lambda each: path(policy.on(each), None), workers, plan.samples)
            plain_scorer = path(replace(policy.on(backend), checkpointed_blocks=()), None)[0]
            size = 0 if plan.token_budget else activation_bytes(plain_scorer, is_checkpointed)
    except BaseException:
        weights.release()
        raise

    reuses_sampling = shares and keeps_activations and plan.samples
    tokens = plan.token_budget or choose_token_budget(
        model, backend, state, size, plan.longest_episode, reuses_sampling
    )
    budget = Budget(
        min(workers.gather(tokens)), "micro-batches of {:,} tokens", ample_tokens(backend, size, reuses_sampling)
    )
    return Executor(*path(policy.on(backend), budget if reuses_sampling else None), weights, workers, budget)


def assemble_second(plan: EnginePlan) -> Executor:
    """Load the plan's teacher or other reference, whole on each worker, and check it as the policy is checked.

    The caller gives it the policy's token budget, once that is known.
    """
    model, settings = plan.second_model, plan.model
    backend = choose_backend(choose_device(settings.device), settings.dtype)
    if isinstance(model, str):  # the revision and the quantisation describe the policy's own files
        other = {"name": model, "quantization": None, "revision": None}
        model = settings if model == settings.name else settings.model_copy(update=other)
    if isinstance(model, ModelSettings):
        model = load_model(model.name, model, backend.device, dtype=backend.dtype, revision=model.revision)
    network = unwrap_model(model).requires_grad_(False)
    if not is_quantised(network):
        network.to(backend.device)
    plan = replace(plan, model=settings.model_copy(update={"fp32_head": False}), activation_checkpointing=False)
    has_images = plan.has_images and takes_images(network.config)
    return assemble(replace(plan, samples=False, has_images=has_images, token_budget=1), network, shard=False)


@torch.no_grad()
def _require_precision(scorer: Scorer) -> None:
    """Refuse a model that cannot run in the compute dtype. Buffers stay in fp32, and a few cannot mix the two."""
    if (dtype := scorer.policy.backend.dtype) == torch.float32:
        return
    try:
        scorer.score([FILLER])
    except RuntimeError as error:
        if "dtype" not in str(error):
            raise
        raise InputError(
            f'this model does not run in {dtype} ({first_line(error)}). Set model.dtype = "float32", '
            "or in a script bf16=False."
        ) from error
