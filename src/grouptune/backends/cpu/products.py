"""Computes a linear layer's matrix products with our C kernels or with PyTorch, whichever is faster here.

PyTorch wins where it has a matrix unit that the kernels do not use: AMX through oneDNN, or Apple's through Accelerate.
"""

import time
from collections.abc import Callable, Collection
from functools import cache

import torch
from torch import Tensor

from grouptune.backends.cpu.build import source_digest
from grouptune.backends.cpu.library import Argument, Library
from grouptune.backends.cpu.runtime import temporary
from grouptune.backends.reference.int8 import SIDE, Int8Weight
from grouptune.backends.reference.linear import TorchProducts, Update
from grouptune.backends.trials import remembered

PRODUCTS = ("decode", "forward", "input_gradient", "weight_gradient")
DECODE_TOKENS = 96  # as FEW_TOKENS in products.c
ROUNDED_BYTES = 72  # that int8.c needs for SIDE values of a token
TRIAL_ROUNDS = 5
CLEAR_WIN = 1.15  # the speed-up that PyTorch must reach. A smaller one may be noise


class KernelProducts(TorchProducts):
    """Computes a linear layer's matrix products with the C kernels, except those named as faster in PyTorch."""

    def __init__(self, library: Library, left_to_torch: Collection[str] = ()) -> None:
        self._library, self.left_to_torch = library, left_to_torch

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, update: Update | None = None) -> Tensor:
        outputs, width = weight.shape
        tokens = inputs.numel() // width
        if self._is_left_to_torch("decode" if tokens <= DECODE_TOKENS else "forward", weight):
            return super().forward(inputs, weight, bias, update)
        result = temporary((*inputs.shape[:-1], outputs), inputs.dtype)
        self._multiply("linear", inputs, weight, update, bias, result, tokens, width, outputs)
        return result

    def input_gradient(self, upstream: Tensor, weight: Tensor, update: Update | None = None) -> Tensor:
        if self._is_left_to_torch("input_gradient", weight):
            return super().input_gradient(upstream, weight, update)
        result = temporary((len(upstream), weight.shape[1]), upstream.dtype)
        self._multiply("linear_input_gradient", upstream, weight, update, result, *result.shape, upstream.shape[1])
        return result

    def weight_gradient(self, upstream: Tensor, inputs: Tensor, total: Tensor, adds: bool) -> None:
        if "weight_gradient" in self.left_to_torch or not total.is_contiguous():
            super().weight_gradient(upstream, inputs, total, adds)
            return
        tensors = upstream.contiguous(), inputs.contiguous(), total
        self._library.call("linear_weight_gradient", *tensors, *inputs.shape, len(total), adds)

    def _is_left_to_torch(self, product: str, weight: Tensor) -> bool:
        return product in self.left_to_torch and not isinstance(weight, Int8Weight)

    def _multiply(self, kernel: str, left: Tensor, weight: Tensor, update: Update | None, *others: Argument) -> None:
        """Call a kernel that multiplies by a layer's weight, or its twin for a weight in 8 bits."""
        weights = [weight]
        if isinstance(weight, Int8Weight):
            tokens, blocks = left.numel() // left.shape[-1], -(-left.shape[-1] // SIDE)
            buffer = temporary((tokens + -tokens % SIDE, blocks, ROUNDED_BYTES), torch.uint8)
            *parts, _ = weight.parts  # the kernels rotate by sums and differences
            kernel, weights = f"int8_{kernel}", [*parts, buffer]
        factors = (update[0].contiguous(), update[1], update[0].shape[1]) if update else (None, None, 0)
        self._library.call(kernel, left.contiguous(), *weights, *others, *factors)


@cache
def faster_in_torch(library: Library) -> list[str]:
    """Return the names of the matrix products at which PyTorch is faster than the C kernels on this machine.

    They are timed once for a machine and kept on disk. Another choice would round otherwise, and a resumed run must be
    bit-exact. Where nothing can be kept, the choice follows from the processor alone.
    """
    try:
        chosen = remembered((library.instructions.name, library.dtype, source_digest()), lambda: time_products(library))
        return [name for name in PRODUCTS if name in chosen]
    except OSError:
        has_amx = library.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
        return list(PRODUCTS[1:]) if has_amx else []


def time_products(library: Library) -> list[str]:
    """Time each matrix product on a small model's layer, and return the names of those that PyTorch clearly wins.

    The choice lasts, so it must not depend on what else the machine is doing. Threads wait for each other whenever one
    loses its core, so the products run on one thread, and only the time in which it runs is counted.
    """

    def filled(*shape: int) -> Tensor:
        return torch.full(shape, 0.5, dtype=library.dtype)

    inputs, weight, upstream, total = filled(512, 768), filled(2048, 768), filled(512, 2048), torch.zeros(2048, 768)
    cold_weights = filled(16, 2048, 768)  # a decode step finds no weight in the cache
    trials: dict[str, Callable[[TorchProducts], object]] = {
        "decode": lambda products: [products.forward(inputs[:32], each, None) for each in cold_weights],
        "forward": lambda products: products.forward(inputs, weight, None),
        "input_gradient": lambda products: products.input_gradient(upstream, weight),
        "weight_gradient": lambda products: products.weight_gradient(upstream, inputs, total, True),
    }
    rivals, threads = (KernelProducts(library), TorchProducts()), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [name for name, trial in trials.items() if _second_wins(trial, *rivals)]
    finally:
        torch.set_num_threads(threads)


def _second_wins(trial: Callable[[TorchProducts], object], *rivals: TorchProducts) -> bool:
    best = [float("inf")] * 2
    for attempt in range(TRIAL_ROUNDS):
        for place, products in enumerate(rivals):
            start = time.thread_time()
            trial(products)
            best[place] = min(best[place], time.thread_time() - start)
        if attempt and best[1] > 2 * best[0]:  # PyTorch may be emulating bf16, which takes seconds
            break
    return best[0] > CLEAR_WIN * best[1]
