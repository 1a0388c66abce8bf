"""The backend for processors, whose kernels are written in C."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from grouptune.backends.backend import Backend
from grouptune.backends.cpu.attention import PathPlan
from grouptune.backends.cpu.captured_step import CpuCapture
from grouptune.backends.cpu.elementwise import Activation, RmsNorm, Rotation, apply, apply_recomputably
from grouptune.backends.cpu.head import KernelHead, Logprobs
from grouptune.backends.cpu.library import Library, best_library
from grouptune.backends.cpu.products import KernelProducts, faster_in_torch
from grouptune.backends.cpu.runtime import CpuRuntime, temporary
from grouptune.backends.protocol import AttentionOptions, AttentionPlan, FastPath, Projection
from grouptune.backends.recomputation import is_recomputable
from grouptune.backends.reference.kernels import Kernels
from grouptune.backends.reference.linear import Linear, Lora, TorchProducts
from grouptune.tree.prefix_tree import Run

FAST_PATHS = tuple(path for path in FastPath if path not in (FastPath.MERGING, FastPath.INSTALLED_KERNELS))


def cpu_backend(dtype: torch.dtype, library: Library | None = None) -> Backend:
    """Return the backend for the processor, with the best C kernels that it can load, or else with PyTorch's.

    A given `library` does all matrix products. Otherwise PyTorch keeps those at which it is faster.
    """
    runtime, chosen = CpuRuntime(), library or best_library(dtype)
    if not chosen:
        return Backend(dtype, runtime, Kernels(runtime))
    products = KernelProducts(chosen, () if library else faster_in_torch(chosen))
    return Backend(dtype, runtime, CpuKernels(runtime, chosen, products), CpuCapture(chosen))


class CpuKernels(Kernels):
    """Computes a model's layers and head with the C kernels of one library, wherever those can read the inputs."""

    fast_paths: Sequence[FastPath] = FAST_PATHS

    def __init__(self, runtime: CpuRuntime, library: Library, products: KernelProducts) -> None:
        super().__init__(runtime)
        self._library, self._products = library, products

    @property
    def name(self) -> str:
        return f"cpu backend ({self._library.instructions.name})" if self.fast_paths else super().name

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
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lora: Lora | None = None,
        known: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        own = [each for each in (weight, bias, *(lora or ())[:2]) if each is not None]
        is_dense = all(each.is_contiguous() for each in own)
        if not self._kernels(FastPath.LINEAR, inputs, *own) or not is_dense or inputs.shape[-1] != weight.shape[1]:
            return super().linear(inputs, weight, bias, lora, known)
        if known or torch.is_grad_enabled():
            return Linear.apply(inputs, weight, bias, known, self._products, *lora or ())
        return self._products.adapted(inputs, weight, bias, lora)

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
        if is_recomputable(values):  # otherwise saving the inputs costs as much as saving the result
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
        # This kernel's only gain is that a captured step skips PyTorch's overhead.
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
        # Under autocast, PyTorch's product would hand the kernel logits of another dtype, and it would write past them.
        if not library or not is_plain or tokens.max() >= head.vocabulary or torch.is_autocast_enabled("cpu"):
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

    def _kernels(self, fast_path: FastPath, *tensors: Tensor | None) -> Library | None:
        """Return the library of C kernels if this fast path is on and they can read these tensors, or else None."""
        return self._library if fast_path in self.fast_paths and self._library.supports(*tensors) else None
