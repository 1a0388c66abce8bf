"""The `Backend` for processors."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from grouptune.backends.cpu import captured_step
from grouptune.backends.cpu.attention import DecodePathPlan, PathPlan
from grouptune.backends.cpu.elementwise import Activation, RmsNorm, Rotation, apply, apply_recomputably
from grouptune.backends.cpu.head import KernelHead, Logprobs
from grouptune.backends.cpu.library import Library, best_library
from grouptune.backends.cpu.memory import keep_freed_memory, mapped_zeros, return_freed_memory, temporary
from grouptune.backends.cpu.products import KernelProducts, faster_in_torch
from grouptune.backends.protocol import AttentionOptions, AttentionPlan, DecodePlan, FastPath, Projection
from grouptune.backends.recomputation import is_recomputable
from grouptune.backends.reference.backend import ReferenceBackend
from grouptune.backends.reference.linear import Linear, TorchProducts
from grouptune.tree.prefix_tree import Run

CAPTURED_ROWS_UNIT = 8  # the products take as long for fewer
MOST_CAPTURED_ROWS = 128  # with more, Python's share of a step is small


class CpuBackend(ReferenceBackend):
    cached_micro_batches = 3  # a processor is short of arithmetic, and not of memory
    reserves_gradients = True

    def __init__(self, device: torch.device, dtype: torch.dtype, library: Library | None = None) -> None:
        """With a `library`, that one does all products. Without, the best is loaded, and PyTorch keeps what it wins."""
        super().__init__(device, dtype)
        keep_freed_memory()
        self._library = library or best_library(dtype)
        self._products = TorchProducts()
        if self._library:
            self.fast_paths = [path for path in FastPath if path not in (FastPath.MERGING, FastPath.INSTALLED_KERNELS)]
            self._products = KernelProducts(self._library, () if library else faster_in_torch(self._library))

    @staticmethod
    def fastest_dtype() -> torch.dtype:
        # Ask for the instructions: oneDNN also claims bf16 where it only emulates it, four times slower.
        has = torch.cpu.get_capabilities()
        is_fast = (has.get("avx512_bf16") or has.get("amx_bf16")) and torch.backends.cpu.get_cpu_capability() != "AVX2"
        return torch.bfloat16 if is_fast else torch.float32

    @property
    def _tuned_name(self) -> str:
        assert self._library is not None
        return f"cpu backend ({self._library.instructions.name})"

    def release_memory(self) -> None:
        return_freed_memory()

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return mapped_zeros(shape, dtype) if all(shape) else super().allocate_cache(shape, dtype)

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        if library := self._kernels(FastPath.ATTENTION):
            return PathPlan(library, runs, from_cache)
        return super().plan_attention(runs, from_cache)

    def attend_tiles(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        library = self._kernels(FastPath.TOWER_ATTENTION, query, key, value)
        if not library or not query.shape == key.shape == value.shape:
            return super().attend_tiles(query, key, value, scale)
        tiles, patches = query.shape[:2]
        runs = [Run(path, 0) for path in np.arange(tiles * patches).reshape(tiles, patches)]
        plan = PathPlan(library, runs, from_cache=False, is_causal=False)
        output = plan.attend(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), AttentionOptions(scale))
        return output.view(query.shape)

    def linear(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, known: Callable[[], Tensor] | None = None
    ) -> Tensor:
        is_dense = weight.is_contiguous() and (bias is None or bias.is_contiguous())
        if (
            not self._kernels(FastPath.LINEAR, inputs, weight, bias)
            or not is_dense
            or inputs.shape[-1] != weight.shape[1]
        ):
            return super().linear(inputs, weight, bias, known)
        if known or torch.is_grad_enabled():
            return Linear.apply(inputs, weight, bias, known, self._products)
        return self._products.forward(inputs, weight, bias)

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        if (library := self._kernels(FastPath.NORM, inputs, weight)) and inputs.shape[-1:] == weight.shape:
            settings = library, float(epsilon), float(offset)
            return apply_recomputably(RmsNorm, settings, inputs.contiguous(), weight.contiguous())
        return super().rms_norm(inputs, weight, epsilon, offset)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if (library := self._kernels(FastPath.ACTIVATION, gate, up)) and gate.shape == up.shape:
            return apply_recomputably(Activation, (library, "swiglu"), gate.contiguous(), up.contiguous())
        return super().swiglu(gate, up)

    def gelu(self, inputs: Tensor) -> Tensor:
        if library := self._kernels(FastPath.ACTIVATION, inputs):
            return apply_recomputably(Activation, (library, "gelu"), inputs.contiguous())
        return super().gelu(inputs)

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, _, tokens, size = values.shape
        library = self._kernels(FastPath.ROTATION, values, cos, sin)
        if not library or cos.requires_grad or size % 2:
            return super().rotate(values, cos, sin)
        angles = [each.expand(batch, tokens, size).contiguous() for each in (cos, sin)]
        if is_recomputable(values):  # or else keeping them would cost as much as keeping the result
            return apply_recomputably(Rotation, (library,), values, *angles)
        return apply(Rotation, library, values, *angles)

    def convolve_step(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor
    ) -> Tensor:
        if not (library := self._kernels(FastPath.RECURRENCE, inputs, weight, bias, states)):
            return super().convolve_step(inputs, weight, bias, states, slots)
        output, tensors = temporary(inputs.shape, inputs.dtype), (inputs.contiguous(), weight.contiguous(), bias)
        library.call("convolve_step", *tensors, states, slots, output, len(inputs), *weight.shape)
        return output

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
        if not (library := self._kernels(FastPath.RECURRENCE, query, key, value)):
            return super().recur_step(query, key, value, log_decay, rate, states, slots, is_delta_rule)
        tensors = [each.contiguous() for each in (query, key, value, log_decay, rate)]
        output, sizes = temporary(value.shape, value.dtype), (*value.shape[:2], *key.shape[1:], value.shape[2])
        library.call("recur_step", *tensors, states, slots, output, *sizes, is_delta_rule)
        return output

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        # The kernel only spares a captured step PyTorch's overhead.
        if (library := self._kernels(FastPath.CAPTURE, target, rows)) and target.shape[1:] == rows.shape[1:]:
            library.call("scatter_rows", rows.contiguous(), target, places, len(rows), rows.numel() // len(rows))
        else:
            super().scatter_rows(target, places, rows)

    def gather_rows(self, source: Tensor, places: Tensor) -> Tensor:
        return torch.index_select(source, 0, places, out=temporary((len(places), *source.shape[1:]), source.dtype))

    def logprobs(
        self, head: Projection, features: Tensor, rows: Tensor, tokens: Tensor, temperature: float, known: Tensor | None
    ) -> Tensor:
        library = self._kernels(FastPath.HEAD, features, head.weight)
        is_plain = head.bias is None and head.softcap is None and head.scale > 0 and head.weight.is_contiguous()
        if not library or not is_plain or tokens.max() >= head.vocabulary:
            return super().logprobs(head, features, rows, tokens, temperature, known)
        products = self._products if FastPath.LINEAR in self.fast_paths else TorchProducts()
        kernel_head = KernelHead(library, products, head.weight, head.vocabulary, head.scale / temperature)
        return Logprobs.apply(features, head.weight, kernel_head, rows, tokens, known)

    def weigh_tokens(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        if not (library := self._kernels(FastPath.DRAWS)) or logits.dtype != torch.float32:
            return super().weigh_tokens(logits, temperature)
        results = temporary(logits.shape, logits.dtype), logits.new_empty(len(logits)), logits.new_empty(len(logits))
        library.call("weigh_tokens", logits.contiguous(), *results, *logits.shape, 1 / temperature)
        return results

    def captured_rows(self, rows: int) -> int | None:
        can_capture = FastPath.CAPTURE in self.fast_paths and FastPath.ATTENTION in self.fast_paths
        return (
            -(-rows // CAPTURED_ROWS_UNIT) * CAPTURED_ROWS_UNIT if can_capture and rows <= MOST_CAPTURED_ROWS else None
        )

    def plan_decoding(self, rows: int, longest_path: int) -> DecodePlan:
        assert self._library is not None
        return DecodePathPlan(self._library, rows, longest_path)

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        return captured_step.capture(step)

    def _kernels(self, fast_path: FastPath, *tensors: Tensor | None) -> Library | None:
        """The library, if this fast path is on and can read these tensors."""
        library = self._library
        return library if library and fast_path in self.fast_paths and library.supports(*tensors) else None
