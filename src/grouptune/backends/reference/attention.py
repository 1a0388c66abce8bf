"""Computes attention on a prefix tree with PyTorch's kernels: each block of tokens gathers the keys on its paths."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grouptune.backends.protocol import AttentionOptions
from grouptune.tree.blocks import Block, plan_blocks
from grouptune.tree.prefix_tree import Run

MAX_FOLDED_QUERIES = 256  # above this, repeating the mask for each query head takes too much memory


class BlockPlan:
    """Computes attention on a prefix tree in plain PyTorch, for any device, dtype and option."""

    def __init__(self, runs: Sequence[Run], device: torch.device, from_cache: bool) -> None:
        self._blocks = plan_blocks(runs)
        key_nodes = np.concatenate([block.key_nodes.ravel() for block in self._blocks])
        self._key_nodes = torch.from_numpy(key_nodes).to(device)
        self._widens = device.type == "cpu" and not from_cache  # the CPU is as fast in fp32, and faster backward
        self._masks: dict[tuple[Block, int | None, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        dtype = query.dtype
        if self._widens:
            query, key, value = query.float(), key.float(), value.float()
        # One gather for all blocks: each gather's backward pass allocates a gradient for the whole tree.
        key_counts = [block.key_nodes.size for block in self._blocks]
        keys = key.index_select(0, self._key_nodes).split(key_counts)
        values = value.index_select(0, self._key_nodes).split(key_counts)
        queries = query.split([block.batch * block.queries for block in self._blocks])

        parts = zip(self._blocks, queries, keys, values, strict=True)
        return torch.cat([self._attend_block(*part, options) for part in parts]).to(dtype)

    def _attend_block(
        self, block: Block, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        attend = self._fused if options.softcap is None and options.sinks is None else self._explicit
        q, k, v = (tensor.unflatten(0, (block.batch, -1)).transpose(1, 2) for tensor in (query, key, value))
        return attend(block, q, k, v, options).transpose(1, 2).flatten(0, 1)

    def _mask(self, block: Block, window: int | None, like: Tensor, repeats: int = 1) -> Tensor:
        """Return a block's additive mask of [batch, 1, repeats x queries, keys], which all layers share."""
        if (key := (block, window, repeats)) not in self._masks:
            if block.distance is None:
                depth = torch.arange(block.keys, dtype=torch.int32, device=like.device)
                distance = (depth[:, None] - depth)[None]
            else:
                distance = torch.from_numpy(block.distance).to(like.device)
            unseen = distance < 0 if window is None else (distance < 0) | (distance >= window)
            mask = like.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
            self._masks[key] = mask.repeat(1, repeats, 1)[:, None]
        return self._masks[key]

    def _fused(self, block: Block, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        batch, heads, queries, size = q.shape
        causal = block.distance is None and (options.window is None or options.window >= block.keys)
        folded = queries <= MAX_FOLDED_QUERIES and not causal
        mask = None if causal else self._mask(block, options.window, q, heads // k.shape[1] if folded else 1)
        if folded:
            # Heads that share a key head become that head's queries, so its keys are read once.
            q = q.reshape(batch, k.shape[1], -1, size)
        elif not q.is_cpu:
            # CUDA's only fused kernel that takes a mask wants as many key heads as query heads.
            k, v = _repeat_heads(k, heads), _repeat_heads(v, heads)
        output = F.scaled_dot_product_attention(
            q, k, v, mask, options.dropout, is_causal=causal, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        return output.reshape(batch, heads, queries, -1)

    def _explicit(self, block: Block, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Compute attention without the fused kernel, which lacks Gemma 2's capped scores and gpt-oss's sinks."""
        # [batch, heads, queries, keys], in fp32 as the fused kernel has them
        scores = q.float() @ _repeat_heads(k, q.shape[1]).float().mT * options.scale
        if options.softcap is not None:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        scores = scores + self._mask(block, options.window, q)
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype)
        return F.dropout(weights, options.dropout) @ _repeat_heads(v, q.shape[1])


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
