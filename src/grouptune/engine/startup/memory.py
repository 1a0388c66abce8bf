"""Shares out the memory that the training state leaves, between merged weights for sampling and activations."""

import gc
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import FastPath
from grouptune.backends.reference.int8 import Int8Weight
from grouptune.core.episodes import Episode
from grouptune.engine.scoring.scorers import Scorer
from grouptune.engine.startup.footprint import StatePlan, WeightCounts, training_bytes
from grouptune.engine.startup.verification import ordinary_tokens
from grouptune.models.patches.activation_cache import cached_layers
from grouptune.models.patches.merging import mergeable_layers
from grouptune.models.policy import transformer_blocks

MIN_TOKEN_BUDGET = 256
MIN_AMPLE_TOKENS = 512  # with fewer, reading the weights takes a share of the time that shows
STATE_SHARE = 0.7  # of a device's memory; the rest is for activations, keys and values
MERGED_SHARE = 0.35  # of the spare memory
MEASURED_TOKENS = 128


class _AllKindsMeasured(Exception):
    """Ends a pass that measures memory, once it has run one transformer block of each kind."""


def spare_memory(model: PreTrainedModel, backend: Backend, plan: StatePlan) -> int:
    """Return the bytes that will be free once the gradients, the optimizer's state and the reference exist."""
    gc.collect()  # reference cycles from the start-up trials hold merged weights
    return backend.runtime.free_memory() - training_bytes(WeightCounts.of(model), plan)


def can_merge(model: PreTrainedModel, backend: Backend, plan: StatePlan) -> bool:
    """Return whether there is room for the sampler's merged copy of the projections, which it keeps for the run."""
    return not (size := _merged_bytes(model, backend)) or size <= MERGED_SHARE * spare_memory(model, backend, plan)


def choose_token_budget(
    model: PreTrainedModel, backend: Backend, plan: StatePlan, token_bytes: int, longest_episode: int, is_cached: bool
) -> int:
    """Return how many tokens a micro-batch should have, so that its activations take half of the spare memory.

    `token_bytes` comes from `activation_bytes`. `is_cached` says that the update may reuse the sampler's activations.
    """
    cached = backend.runtime.cached_micro_batches * is_cached
    cached_values = cached * sum(layer.out_features for layer in cached_layers(model.get_decoder()))
    spare = spare_memory(model, backend, plan) - _merged_bytes(model, backend)
    fitting = spare // (2 * token_bytes + cached_values * backend.dtype.itemsize)
    # A micro-batch that reads the sampler's activations keeps half as many, and a larger one splits fewer groups.
    ample = backend.runtime.ample_token_budget * (2 if cached else 1)
    # Long prompts need room for several answers beside them, or every answer would repeat its prompt.
    return max(MIN_TOKEN_BUDGET, min(fitting, max(ample, 2 * longest_episode)))


def ample_tokens(backend: Backend, token_bytes: int, is_cached: bool) -> int | None:
    """Return the number of tokens past which this model's micro-batches only take more memory, if that is known."""
    if not token_bytes or not (most := backend.runtime.ample_activation_bytes):
        return None
    return max(MIN_AMPLE_TOKENS, most // token_bytes) * (2 if is_cached else 1)


def activation_bytes(scorer: Scorer, is_checkpointed: bool) -> int:
    """Measure how many bytes a training pass holds for each of its tokens, with a scorer that does no checkpointing."""
    policy = scorer.policy
    tokens = ordinary_tokens(policy, MEASURED_TOKENS + 1)
    by_block = [size // (len(tokens) - 1) for size in _saved_bytes(scorer, tokens)]
    if not is_checkpointed:
        return max(1, sum(by_block))
    # Each block keeps its input, and one block at a time has activations and a few of their gradients.
    width = policy.model.get_input_embeddings().weight.shape[-1]
    return len(by_block) * width * policy.backend.dtype.itemsize + max(by_block) * 5 // 4


def _saved_bytes(scorer: Scorer, tokens: list[int]) -> list[int]:
    """Return the bytes that each block saves for a backward pass on these tokens, or one total if it has no blocks."""
    model = scorer.policy.model
    blocks = transformer_blocks(model.get_decoder())
    kinds = {block: tuple((p.shape, p.requires_grad) for p in block.parameters()) for block in blocks}
    by_kind: dict[object, int] = {}
    # The tensors are held, so that no address is used twice.
    seen: dict[int, Tensor] = {
        each.untyped_storage().data_ptr(): each for each in model.parameters() if not isinstance(each, Int8Weight)
    }
    sizes: list[int] = []

    def count(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() not in seen:
            seen[storage.data_ptr()] = tensor.detach()
            sizes.append(storage.nbytes())

    def end_block(block: nn.Module, *_: object) -> None:
        by_kind[kinds[block]] = sum(sizes)
        sizes.clear()
        if by_kind.keys() == set(kinds.values()):
            raise _AllKindsMeasured

    def with_gradient(_: nn.Module, __: object, output: Tensor) -> Tensor:
        """Make the embeddings require a gradient, so that frozen blocks save what they would after a trained layer."""
        return output + output.new_zeros((), requires_grad=True)

    with ExitStack() as hooks, suppress(_AllKindsMeasured), torch.enable_grad():
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(with_gradient))
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(end_block))
        with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
            scorer.features([Episode(tuple(tokens), (len(tokens) - 1,))])
    return [by_kind[kind] for kind in kinds.values() if kind in by_kind] or [sum(sizes)]


def _merged_bytes(model: PreTrainedModel, backend: Backend) -> int:
    layers: list[Any] = mergeable_layers(model.get_decoder()) if FastPath.MERGING in backend.fast_paths else []
    return sum(layer.weight.numel() for layer in layers) * backend.dtype.itemsize
