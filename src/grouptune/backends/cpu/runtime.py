"""Allocates large tensors on the CPU so that a step causes few page faults and does not fragment the heap."""

import ctypes
import math
import mmap
import platform
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor

from grouptune.backends.cpu.library import observer
from grouptune.backends.reference.runtime import Runtime

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
CACHE_LINE = 64
LARGE_BYTES = 2**17
HUGE_PAGE_BYTES = 2**27  # smaller tensors get no huge pages, since the half-used ones would add up


class CpuRuntime(Runtime):
    """Manages the processor's memory. With glibc, creating one stops freed memory from going back to the system."""

    ample_activation_bytes = 700 * 2**20
    cached_micro_batches = 3  # on a processor, arithmetic is scarcer than memory
    reserves_gradients = True
    trial_operations = 1e13  # about a minute on two cores

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        if libc := _glibc():  # it would return each large tensor to the system, only to fault its pages in again
            libc.mallopt(M_MMAP_MAX, 0)
            libc.mallopt(M_TRIM_THRESHOLD, -1)
            libc.mallopt(M_MXFAST, 0)  # small freed pieces then merge, and large tensors fit again

    @staticmethod
    def fastest_dtype() -> torch.dtype:
        # Ask for the instructions: oneDNN also claims bf16 where it only emulates it, four times slower.
        has = torch.cpu.get_capabilities()
        is_fast = (has.get("avx512_bf16") or has.get("amx_bf16")) and torch.backends.cpu.get_cpu_capability() != "AVX2"
        return torch.bfloat16 if is_fast else torch.float32

    def release_memory(self) -> None:
        if libc := _glibc():
            libc.malloc_trim(0)

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return zeros that are mapped apart from the heap, so that only the pages which are written take memory."""
        if not all(shape):
            return super().allocate_cache(shape, dtype)
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        if len(pages) >= HUGE_PAGE_BYTES:
            with suppress(AttributeError, OSError):  # only Linux has them
                pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=dtype).view(*shape)


def temporary(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor for a kernel's result, without fragmenting the heap as `torch.empty` would.

    torch asks for aligned memory, and glibc then wants a hole a little larger than the tensor. So the hole that one
    layer's temporary leaves is no use to the next layer's, and the heap grows to twice what is in it. numpy's
    plain `malloc` fits.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE_BYTES or observer.get():  # a captured step has a pool of its own
        return torch.empty(tuple(shape), dtype=dtype)
    block = np.empty(size + CACHE_LINE, dtype=np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return torch.from_numpy(block[start : start + size]).view(dtype).view(*shape).detach()


def temporary_like(tensor: Tensor) -> Tensor:
    """Return an uninitialised, contiguous tensor of this one's shape and dtype, without fragmenting the heap."""
    return temporary(tensor.shape, tensor.dtype)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
