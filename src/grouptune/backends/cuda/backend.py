"""The backend for GPUs with Triton. Under Triton's interpreter it also runs on the CPU, without CUDA graphs."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from grouptune.backends.backend import Backend
from grouptune.backends.cuda import launchers
from grouptune.backends.cuda.attention import CapturedPlan, KernelPlan
from grouptune.backends.cuda.cards import Card
from grouptune.backends.cuda.fusion import fuse
from grouptune.backends.cuda.graphs import capture_graph
from grouptune.backends.cuda.movable import is_movable
from grouptune.backends.cuda.runtime import CudaRuntime
from grouptune.backends.cuda.tracing import NotCapturableError, constants, runnable, trace
from grouptune.backends.protocol import AttentionPlan, DecodePlan, Draws, FastPath
from grouptune.backends.reference.kernels import Kernels
from grouptune.tree.prefix_tree import Run

log = logging.getLogger(__name__)

LEAST_CAPTURED_ROWS = 8
LEFT_TO_TORCH = FastPath.TOWER_ATTENTION, FastPath.LINEAR, FastPath.ACTIVATION, FastPath.HEAD
FAST_PATHS = tuple(path for path in FastPath if path not in LEFT_TO_TORCH)


def cuda_backend(runtime: CudaRuntime, dtype: torch.dtype, card: Card) -> Backend:
    """Return the backend with Triton's kernels and CUDA graphs, tuned for this card."""
    return Backend(dtype, runtime, CudaKernels(runtime, card), CudaCapture(runtime, card))


class CudaKernels(Kernels):
    """Computes attention on the tree, and the small operations of a decode step, with Triton kernels."""

    fast_paths: Sequence[FastPath] = FAST_PATHS
    timed_paths = FastPath.ATTENTION, FastPath.CAPTURE  # Triton makes no tensor-core code for a T4

    def __init__(self, runtime: CudaRuntime, card: Card) -> None:
        super().__init__(runtime)
        self._card = card

    @property
    def name(self) -> str:
        return f"cuda backend (sm{self._card.capability})" if self.fast_paths else super().name

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        plain = partial(super().plan_attention, runs, from_cache)
        if FastPath.ATTENTION in self.fast_paths:
            return KernelPlan(runs, self._card, self._runtime.upload, plain, from_cache)
        return plain()

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        if self._is_sampling_with(FastPath.NORM) and inputs.shape[-1:] == weight.shape and inputs.numel():
            return launchers.rms_norm(inputs, weight, float(epsilon), float(offset))
        return super().rms_norm(inputs, weight, epsilon, offset)

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self._is_sampling_with(FastPath.ROTATION) and len(values) == len(cos) == 1 and values.shape[3] % 2 == 0:
            return launchers.rotate([values], cos, sin)[0]
        return super().rotate(values, cos, sin)

    def convolve_step(self, *args: Any, **kwargs: Any) -> Tensor:
        step = launchers.convolve_step if FastPath.RECURRENCE in self.fast_paths else super().convolve_step
        return step(*args, **kwargs)

    def recur_step(self, *args: Any, **kwargs: Any) -> Tensor:
        step = launchers.recur_step if FastPath.RECURRENCE in self.fast_paths else super().recur_step
        return step(*args, **kwargs)

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        if FastPath.CAPTURE in self.fast_paths and is_movable(target):  # PyTorch's kernel would keep its address
            launchers.scatter_rows([target], places, [rows.to(target.dtype)])
        else:
            super().scatter_rows(target, places, rows)

    def draw_tokens(self, *args: Any, **kwargs: Any) -> Draws:
        draw = launchers.draw_tokens if FastPath.DRAWS in self.fast_paths else super().draw_tokens
        return draw(*args, **kwargs)

    def _is_sampling_with(self, fast_path: FastPath) -> bool:
        # These kernels have no backward pass, and the KL reference's pass must round as the policy's does.
        return fast_path in self.fast_paths and torch.is_inference_mode_enabled()


class CudaCapture:
    """Traces a decode step, fuses its small operations, and captures the result as a CUDA graph."""

    needs: Sequence[FastPath] = (FastPath.CAPTURE,)
    bursts = outlives_caches = True
    break_even = 0

    def __init__(self, runtime: CudaRuntime, card: Card) -> None:
        self._runtime, self._card, self._notices = runtime, card, set[str]()

    def padded_rows(self, rows: int) -> int | None:
        return max(LEAST_CAPTURED_ROWS, 1 << (rows - 1).bit_length())

    def plan_decoding(self, rows: int, longest_path: int) -> DecodePlan:
        return CapturedPlan(rows, self._card, self._runtime.upload)

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        try:
            fuse(graph := trace(step))
            fused, is_gpu = runnable(graph), self._runtime.device.type == "cuda"
            return capture_graph(fused, self._stream, constants(graph)) if is_gpu else fused
        except NotCapturableError as obstacle:
            if (notice := f"{FastPath.CAPTURE} is not used, because {obstacle}.") not in self._notices:
                self._notices.add(notice)
                log.warning(notice)
            return None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._runtime.device)  # one for all captures, since cuBLAS keeps a workspace for each
