"""The `Backend` for NVIDIA GPUs. On the CPU, under Triton's interpreter, it does the same short of the CUDA graph."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from grouptune.backends.cuda import draws, elementwise, recurrence
from grouptune.backends.cuda.attention import CapturedPlan, KernelPlan
from grouptune.backends.cuda.cards import Card
from grouptune.backends.cuda.device import PlainCudaBackend
from grouptune.backends.cuda.fusion import fuse
from grouptune.backends.cuda.graphs import capture_graph
from grouptune.backends.cuda.movable import is_movable, movable, move
from grouptune.backends.cuda.tracing import NotCapturableError, runnable, trace
from grouptune.backends.protocol import AttentionPlan, DecodePlan, Draws, FastPath
from grouptune.tree.prefix_tree import Run

log = logging.getLogger(__name__)

LEAST_CAPTURED_ROWS = 8
LEFT_TO_TORCH = FastPath.TOWER_ATTENTION, FastPath.LINEAR, FastPath.ACTIVATION, FastPath.HEAD
FAST_PATHS = [path for path in FastPath if path not in LEFT_TO_TORCH]


class CudaBackend(PlainCudaBackend):
    timed_paths = (FastPath.ATTENTION, FastPath.CAPTURE)  # Triton makes no tensor-core code for a T4
    page_size = 32
    decodes_in_bursts = captures_outlive_caches = True

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card | None = None) -> None:
        super().__init__(device, dtype)
        self.fast_paths, self._card = FAST_PATHS, card or Card.of(device)
        self._notices: set[str] = set()  # shared with the copies that `keeping` makes

    @property
    def _tuned_name(self) -> str:
        return f"cuda backend (sm{self._card.capability})"

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        zeros = super().allocate_cache(shape, dtype)
        return movable(zeros) if FastPath.CAPTURE in self.fast_paths else zeros

    def resize_cache(self, cache: Tensor, rows: int) -> Tensor:
        resized = super().resize_cache(cache, rows)
        if not is_movable(cache):
            return resized
        move(cache, resized)
        return cache

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        plain = partial(super().plan_attention, runs, from_cache)
        if FastPath.ATTENTION in self.fast_paths:
            return KernelPlan(runs, self._card, self.upload, plain, from_cache)
        return plain()

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        if self._is_sampling_with(FastPath.NORM) and inputs.shape[-1:] == weight.shape and inputs.numel():
            return elementwise.rms_norm(inputs, weight, float(epsilon), float(offset))
        return super().rms_norm(inputs, weight, epsilon, offset)

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self._is_sampling_with(FastPath.ROTATION) and len(values) == len(cos) == 1 and values.shape[3] % 2 == 0:
            return elementwise.rotate([values], cos, sin)[0]
        return super().rotate(values, cos, sin)

    def convolve_step(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor
    ) -> Tensor:
        step = recurrence.convolve_step if FastPath.RECURRENCE in self.fast_paths else super().convolve_step
        return step(inputs, weight, bias, states, slots)

    def recur_step(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        rate: Tensor,
        states: Tensor,
        slots: Tensor,
        is_delta_rule: bool,
    ) -> Tensor:
        step = recurrence.recur_step if FastPath.RECURRENCE in self.fast_paths else super().recur_step
        return step(query, key, value, log_decay, rate, states, slots, is_delta_rule)

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        if is_movable(target):
            elementwise.scatter_rows([target], places, [rows.to(target.dtype)])
        else:
            super().scatter_rows(target, places, rows)

    def draw_tokens(
        self, logits: Tensor, temperature: float, candidates: Tensor | None, rows: Tensor, noise: Tensor
    ) -> Draws:
        draw = draws.draw_tokens if FastPath.DRAWS in self.fast_paths else super().draw_tokens
        return draw(logits, temperature, candidates, rows, noise)

    def captured_rows(self, rows: int) -> int | None:
        return max(LEAST_CAPTURED_ROWS, 1 << (rows - 1).bit_length()) if FastPath.CAPTURE in self.fast_paths else None

    def plan_decoding(self, rows: int, longest_path: int) -> DecodePlan:
        return CapturedPlan(rows, self._card, self.upload)

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        try:
            fuse(graph := trace(step))
            return capture_graph(runnable(graph), self._stream) if self.device.type == "cuda" else runnable(graph)
        except NotCapturableError as obstacle:
            if (notice := f"{FastPath.CAPTURE} is not used, because {obstacle}.") not in self._notices:
                self._notices.add(notice)
                log.warning(notice)
            return None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)  # one for all captures, since cuBLAS keeps a workspace for each

    def _is_sampling_with(self, fast_path: FastPath) -> bool:
        """These kernels have no backward pass, and the reference's pass must round as the policy's does."""
        return fast_path in self.fast_paths and torch.is_inference_mode_enabled()
