"""Where the CPU's large tensors live, so that a step neither faults pages in nor scatters the heap."""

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

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
CACHE_LINE = 64
LARGE_BYTES = 2**17
HUGE_PAGE_BYTES = 2**27  # in each of many smaller tensors, a huge page that is half used would add up


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault its pages in again."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_MXFAST, 0)  # small freed pieces then merge with their neighbours, and large tensors fit again


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def temporary(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty`, for a kernel's result.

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
    return temporary(tensor.shape, tensor.dtype)


def mapped_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Apart from the heap, so that only the pages which are written take memory."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if len(pages) >= HUGE_PAGE_BYTES:
        with suppress(AttributeError, OSError):  # only Linux has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
