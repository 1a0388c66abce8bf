"""The backend for Apple's GPUs. MPS compiles a graph for each new shape and keeps it, so sizes are rounded up."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import AttentionOptions, AttentionPlan
from grouptune.backends.reference.attention import BlockPlan
from grouptune.backends.reference.kernels import Kernels
from grouptune.backends.reference.runtime import Runtime
from grouptune.tree.blocks import BLOCK_QUERIES, Block
from grouptune.tree.listing import list_keys
from grouptune.tree.prefix_tree import Run

LEAST_SIZE = 8
DECODED_QUERIES = 8  # in a block. More would waste work, since each masks the others' keys


def mps_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the backend for Apple's GPU. On another device it does the same work, which is how it is tested."""
    runtime = MpsRuntime(device)
    return Backend(dtype, runtime, MpsKernels(runtime))


class MpsRuntime(Runtime):
    """Manages Apple's GPU, which shares the machine's memory, and pads each pass to one of a few sizes."""

    ample_token_budget = 2048

    def total_memory(self) -> int:
        return torch.mps.recommended_max_memory() if self.device.type == "mps" else super().total_memory()

    def padded_size(self, size: int) -> int:
        """Round a size up to 8, 16, 24, 32, 48, 64, 96 and so on, which are two sizes for each doubling."""
        unit = max(LEAST_SIZE, 1 << max(0, (size - 1).bit_length() - 2))
        return -(-size // unit) * unit


class MpsKernels(Kernels):
    """Uses PyTorch's kernels, in the forms that are fast on MPS."""

    @property
    def name(self) -> str:
        return "mps backend"

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        return UniformPlan(runs, self._runtime.device, self._runtime.padded_size)

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        target[places] = rows  # before torch 2.13, `index_copy_` on MPS walks the whole target


class UniformPlan(BlockPlan):
    """Computes attention in blocks of equally many queries, with each block's keys padded to one of a few sizes."""

    def __init__(self, runs: Sequence[Run], device: torch.device, padded_size: Callable[[int], int]) -> None:
        self._blocks, self._masks = list(_uniform_blocks(runs, padded_size)), {}
        self._block_nodes = [torch.from_numpy(block.key_nodes[0]).to(device) for block in self._blocks]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        queries = query.split(self._blocks[0].queries)
        outputs = [
            self._attend_block(block, own, key.index_select(0, nodes), value.index_select(0, nodes), options)
            for block, own, nodes in zip(self._blocks, queries, self._block_nodes, strict=True)
        ]
        return torch.cat(outputs)


def _uniform_blocks(runs: Sequence[Run], padded_size: Callable[[int], int]) -> Iterator[Block]:
    listing, size = list_keys(runs), DECODED_QUERIES if all(run.new_count == 1 for run in runs) else BLOCK_QUERIES
    count = len(listing.query_depths)
    for start in range(0, count, size):
        queries = np.arange(start, min(start + size, count))[:, None]
        keys = listing.keys[:, (listing.keys[2] <= queries[-1]) & (start < listing.keys[3])]
        nodes, depths, first, end = np.pad(keys, ((0, 0), (0, padded_size(keys.shape[1]) - keys.shape[1])))
        distance = np.where((first <= queries) & (queries < end), listing.query_depths[queries] - depths, -1)
        yield Block(nodes.astype(np.int64)[None], len(queries), distance.astype(np.int32)[None])
