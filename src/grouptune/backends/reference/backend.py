"""The `Backend` of plain PyTorch. The others derive from it, and replace what they do faster."""

import copy
import errno
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import psutil
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from grouptune.backends.host_memory import host_memory
from grouptune.backends.protocol import AttentionPlan, DecodePlan, Draws, FastPath, Projection
from grouptune.backends.reference import recurrence
from grouptune.backends.reference.attention import BlockPlan
from grouptune.backends.reference.draws import race
from grouptune.backends.reference.head import ChunkedLogprobs
from grouptune.backends.reference.linear import Linear, TorchProducts
from grouptune.tree.prefix_tree import Run

# The allocators of the CPU and of MPS raise a plain RuntimeError, and so does a failed `new` in C++.
OUT_OF_MEMORY_TEXTS = ("DefaultCPUAllocator", "out of memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """True if an allocation failed, on any device, in torch, numpy or the operating system."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return type(error) is RuntimeError and any(text in str(error) for text in OUT_OF_MEMORY_TEXTS)


class ReferenceBackend:
    timed_paths: Sequence[FastPath] = ()
    ample_token_budget = 1024
    cached_micro_batches = 0
    reserves_gradients = False
    page_size = 16
    decodes_in_bursts = captures_outlive_caches = False
    is_out_of_memory = staticmethod(is_out_of_memory)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.fast_paths: Sequence[FastPath] = ()

    @staticmethod
    def fastest_dtype() -> torch.dtype:
        return torch.float32

    @property
    def name(self) -> str:
        kind = self._tuned_name if self.fast_paths else f"reference backend on {self.device.type}"
        return f"{kind}, {str(self.dtype).removeprefix('torch.')}"

    @property
    def _tuned_name(self) -> str:
        return f"{self.device.type} backend"

    def with_fast_paths(self, fast_paths: Collection[FastPath]) -> Self:
        narrowed = copy.copy(self)
        narrowed.fast_paths = [path for path in self.fast_paths if path in fast_paths]
        return narrowed

    def total_memory(self) -> int:
        return host_memory().total // _local_workers()

    def free_memory(self) -> int:
        return host_memory().available // 2 // _local_workers()  # other programs need the rest

    def memory_limit(self) -> int:
        return host_memory().with_swap // _local_workers()

    def peak_memory(self) -> int:
        return int(psutil.Process().memory_info().rss)  # the allocator keeps what it has been given

    def release_memory(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def resize_cache(self, cache: Tensor, rows: int) -> Tensor:
        resized = self.allocate_cache((rows, *cache.shape[1:]), cache.dtype)
        resized[: len(cache)] = cache[:rows]
        return resized

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        return tensor.cpu().numpy

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def padded_size(self, size: int) -> int:
        return size

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        return BlockPlan(runs, self.device, from_cache)

    def attend_tiles(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2)

    def linear(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, known: Callable[[], Tensor] | None = None
    ) -> Tensor:
        return Linear.apply(inputs, weight, bias, known, TorchProducts()) if known else F.linear(inputs, weight, bias)

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        unit = F.rms_norm(inputs.float(), inputs.shape[-1:], eps=epsilon)
        return (unit * (weight.float() + offset)).to(inputs.dtype) if offset else weight * unit.to(inputs.dtype)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def gelu(self, inputs: Tensor) -> Tensor:
        return F.gelu(inputs, approximate="tanh")

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = values.chunk(2, dim=-1)
        return values * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]

    def convolve_step(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor
    ) -> Tensor:
        return recurrence.convolve_step(inputs, weight, bias, states, slots)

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
        return recurrence.recur_step(query, key, value, log_decay, rate, states, slots, is_delta_rule)

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        target.index_copy_(0, places, rows)

    def gather_rows(self, source: Tensor, places: Tensor) -> Tensor:
        return source.index_select(0, places)

    def logprobs(
        self, head: Projection, features: Tensor, rows: Tensor, tokens: Tensor, temperature: float, known: Tensor | None
    ) -> Tensor:
        return ChunkedLogprobs.apply(features, head.weight, head.bias, rows, tokens, head, temperature, known)

    def weigh_tokens(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        probabilities = logprobs.exp()
        normalisers = logits.amax(-1) / temperature - logprobs.amax(-1)
        return probabilities, normalisers, -(probabilities * logprobs).nansum(-1)

    def draw_tokens(
        self, logits: Tensor, temperature: float, candidates: Tensor | None, rows: Tensor, noise: Tensor
    ) -> Draws:
        weights, normalisers, entropies = self.weigh_tokens(logits, temperature)
        tokens = race(weights if candidates is None else self.weigh_tokens(candidates, 1.0)[0], rows, noise)
        return Draws(tokens, logits[rows, tokens] / temperature - normalisers[rows], entropies[rows])

    def captured_rows(self, rows: int) -> int | None:
        return None

    def plan_decoding(self, rows: int, longest_path: int) -> DecodePlan:
        raise NotImplementedError("this backend captures no steps")

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        return None


def _local_workers() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
