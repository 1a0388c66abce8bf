"""The `Backend` for Apple's GPUs. MPS compiles a graph for each new shape and keeps it, so sizes are rounded up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grouptune.backends.mps.attention import UniformPlan
from grouptune.backends.protocol import AttentionPlan
from grouptune.backends.reference.backend import ReferenceBackend
from grouptune.tree.prefix_tree import Run

LEAST_SIZE = 8


class MpsBackend(ReferenceBackend):
    ample_token_budget = 2048

    @property
    def name(self) -> str:
        return f"mps backend, {str(self.dtype).removeprefix('torch.')}"

    def total_memory(self) -> int:
        return torch.mps.recommended_max_memory() if self.device.type == "mps" else super().total_memory()

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        target[places] = rows  # before torch 2.13, `index_copy_` on MPS walks the whole target

    def padded_size(self, size: int) -> int:
        """8, 16, 24, 32, 48, 64, 96 and so on: two sizes for each doubling, and at most half as much again."""
        unit = max(LEAST_SIZE, 1 << max(0, (size - 1).bit_length() - 2))
        return -(-size // unit) * unit

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        return UniformPlan(runs, self.device, self.padded_size)
