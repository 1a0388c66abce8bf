"""The CUDA backend on the GPU if the tests have one, and otherwise on the CPU under Triton's interpreter."""

import numpy as np
import tiny
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from grouptune.backends.cuda.backend import cuda_backend
from grouptune.backends.cuda.cards import Card
from grouptune.backends.cuda.runtime import CudaRuntime
from grouptune.backends.reference.runtime import Runtime

ON_GPU = tiny.DEVICE.type == "cuda"
# From the table of compute capabilities in NVIDIA's programming guide, with a T4, an A100, an RTX 3090 and an H100.
CARDS = {
    "sm75": Card(75, 64 * 1024, 40),
    "sm80": Card(80, 163 * 1024, 108),
    "sm86": Card(86, 99 * 1024, 82),
    "sm90": Card(90, 227 * 1024, 132),
}
SMALL_CARD = Card(80, 163 * 1024, 3)  # the interpreter runs one program after the other, so few splits are quicker


class InterpretedRuntime(CudaRuntime):
    download = Runtime.download

    def total_memory(self):
        return 2**34

    def free_memory(self):
        return 2**33


def _call_within_kernel(function, *args, **kwargs):
    """The interpreter replaces all of Triton's language anew for each inner call, which is most of its time."""
    is_ours = function.fn.__module__.startswith("grouptune")
    return function.rewrite()(*args, **kwargs) if is_ours else _own_call(function, *args, **kwargs)


_own_call, InterpretedFunction.__call__ = InterpretedFunction.__call__, _call_within_kernel


def _dot(builder, *operands):
    """The interpreter keeps bf16 values as their bits, and would multiply those."""

    def widened(values):
        return TensorHandle((values.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    return _own_dot(builder, *(widened(each) if each.dtype.is_bf16() else each for each in operands[:2]), *operands[2:])


_own_dot, InterpreterBuilder.create_dot = InterpreterBuilder.create_dot, _dot


def interpreted_backend(dtype, card):
    return cuda_backend(InterpretedRuntime(torch.device("cpu")), dtype, card)


def backend(dtype=torch.float32, card=SMALL_CARD):
    return (
        cuda_backend(CudaRuntime(tiny.DEVICE), dtype, Card.of(tiny.DEVICE))
        if ON_GPU
        else interpreted_backend(dtype, card)
    )
