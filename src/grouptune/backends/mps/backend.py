"""The backend for Apple's GPUs. MPS compiles a graph for each new shape and keeps it, so sizes are rounded up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grouptune.backends.backend import Backend
from grouptune.backends.mps.attention import UniformPlan
from grouptune.backends.protocol import AttentionPlan
from grouptune.backends.reference.kernels import Kernels
from grouptune.backends.reference.runtime import Runtime
from grouptune.tree.prefix_tree import Run

LEAST_SIZE = 8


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
