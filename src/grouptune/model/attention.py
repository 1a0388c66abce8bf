"""The attention function that transformers calls in every layer of a shared forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from grouptune.model.native.attention import Paths, attend, fits_attention
from grouptune.model.plan import Block, Kernel, KeyValueStore, Plan

TREE_ATTENTION = "grouptune_tree"
MAX_FOLDED_QUERIES = 256  # folding repeats the mask, which is large beyond this


@dataclass(frozen=True)
class TreePass:
    """Travels as a keyword of `forward`, so a recomputed backward pass still sees its own batch."""

    plan: Plan | Paths | Kernel
    windows: list[int | None]  # by layer, or a single one for all
    store: KeyValueStore | None = None


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """From the config, because some models apply their window through the mask alone."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    return [window if kind == "sliding_attention" else None for kind in kinds] if kinds else [window]


@contextmanager
def using_attention(config: PreTrainedConfig, implementation: str | None) -> Iterator[None]:
    previous = config._attn_implementation
    config._attn_implementation = implementation
    try:
        yield
    finally:
        config._attn_implementation = previous


def tree_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,  # [1, kv_heads, tokens, size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: TreePass,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    plan, windows = tree_pass.plan, tree_pass.windows
    window = windows[module.layer_idx if len(windows) > 1 else 0]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not isinstance(plan, Plan | Paths):
        if dropout or s_aux is not None:
            raise NotImplementedError("the kernel has no attention dropout, and no sinks")
        return plan.attend(query, key, value, window, scale=scale, softcap=softcap), None
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if tree_pass.store is not None:
        key, value = tree_pass.store.exchange(key, value)
    if isinstance(plan, Paths):
        if not dropout and softcap is None and s_aux is None and fits_attention(query, key, value):
            return attend(plan, query, key, value, window, scale), None
        plan = plan.portable
    dtype = query.dtype
    if query.is_cpu and tree_pass.store is None:  # in fp32 the kernel is as fast, and its backward pass faster
        query, key, value = query.float(), key.float(), value.float()

    # One gather for all blocks: each gather's backward pass allocates a gradient for the whole tree.
    key_counts = [block.batch * block.keys for block in plan.blocks]
    keys = key.index_select(0, plan.key_nodes).split(key_counts)
    values = value.index_select(0, plan.key_nodes).split(key_counts)
    queries = query.split([block.batch * block.queries for block in plan.blocks])

    outputs = []
    for block, *tensors in zip(plan.blocks, queries, keys, values, strict=True):
        q, k, v = (tensor.unflatten(0, (block.batch, -1)).transpose(1, 2) for tensor in tensors)
        if softcap is None and s_aux is None:
            output = _fused(block, q, k, v, window, scale, dropout)
        else:
            output = _explicit(q, k, v, block.mask(window, q), scale, dropout, softcap, s_aux)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None].to(dtype), None  # [1, tokens, heads, size]


def _fused(block: Block, q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float, dropout: float) -> Tensor:
    batch, heads, queries, size = q.shape
    causal = block.distance is None and (window is None or window >= block.keys)
    folded = queries <= MAX_FOLDED_QUERIES and not causal
    mask = None if causal else block.mask(window, q, heads // k.shape[1] if folded else 1)
    if folded:
        # Heads that share a key head become that head's queries, so its keys are read once.
        q = q.reshape(batch, k.shape[1], -1, size)
    elif not q.is_cpu:
        # CUDA's only fused kernel that takes a mask wants as many key heads as query heads.
        k, v = _repeat_heads(k, heads), _repeat_heads(v, heads)
    output = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return output.reshape(batch, heads, queries, -1)


def _explicit(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For what the fused kernel lacks: Gemma 2's capped scores and gpt-oss's attention sinks."""
    scores = q @ _repeat_heads(k, q.shape[1]).mT * scale  # [batch, heads, queries, keys]
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype)
    return F.dropout(weights, dropout) @ _repeat_heads(v, q.shape[1])


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


AttentionInterface.register(TREE_ATTENTION, tree_attention)
