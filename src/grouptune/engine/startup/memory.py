"""How the memory that the training state leaves is spent."""

import gc
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from grouptune.backends.protocol import Backend, FastPath
from grouptune.engine.startup.footprint import StatePlan, WeightCounts, state_bytes
from grouptune.models.patches.merging import mergeable_layers

MIN_TOKEN_BUDGET = 256
STATE_SHARE = 0.7  # of a device's memory; the rest is for activations, keys and values
MERGED_SHARE = 0.35  # of the spare memory
BLOCK_ACTIVATIONS = 32  # values that a gated transformer block keeps for its backward pass, for each hidden unit


def fits_unsharded(model: PreTrainedModel, backend: Backend, plan: StatePlan) -> bool:
    """True if one worker can hold the whole training state, with room for activations."""
    return state_bytes(WeightCounts.of(model), replace(plan, shards=1)) <= STATE_SHARE * backend.total_memory()


def spare_memory(model: PreTrainedModel, backend: Backend, slices: int = 1) -> int:
    """The bytes that will be free once the gradients and Adam's moments exist, cut into this many `slices`."""
    gc.collect()  # the traces of the trials at start-up are cycles, and hold merged weights
    return int(backend.free_memory() - 12 * model.num_parameters(only_trainable=True) / slices)


def can_merge(model: PreTrainedModel, backend: Backend, slices: int) -> bool:
    """True if there is room for the sampler's merged copy of the projections, which it keeps for the whole run."""
    return _merged_bytes(model, backend) <= MERGED_SHARE * spare_memory(model, backend, slices)


def _merged_bytes(model: PreTrainedModel, backend: Backend) -> int:
    layers: list[Any] = mergeable_layers(model.get_decoder()) if FastPath.MERGING in backend.fast_paths else []
    return sum(layer.weight.numel() for layer in layers) * backend.dtype.itemsize


def choose_token_budget(
    model: PreTrainedModel,
    backend: Backend,
    longest_episode: int,
    slices: int,
    is_checkpointed: bool,
    reuses_sampling: bool,
) -> int:
    """Tokens in a micro-batch, so that its activations take about half of the memory that is left."""
    config = model.config.get_text_config()
    blocks = config.num_hidden_layers
    # With checkpointing each block keeps its input, and one block at a time has activations and their gradients.
    kept = blocks + 2 * BLOCK_ACTIVATIONS if is_checkpointed else blocks * BLOCK_ACTIVATIONS
    spare = spare_memory(model, backend, slices) - _merged_bytes(model, backend)
    fitting = spare // 2 // (kept * config.hidden_size * backend.dtype.itemsize)
    # A micro-batch that reads the sampler's activations keeps half as many, and a larger one splits fewer groups.
    ample = backend.ample_token_budget * (2 if reuses_sampling and backend.cached_micro_batches else 1)
    # Long prompts need room for several answers beside them, or every answer would repeat its prompt.
    return int(max(MIN_TOKEN_BUDGET, min(fitting, max(ample, 2 * longest_episode))))
