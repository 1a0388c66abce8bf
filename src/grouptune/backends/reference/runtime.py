"""Manages a device's memory and the copies to and from it, in plain PyTorch."""

import errno
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.backends.host_memory import host_memory

# The allocators of the CPU and of MPS raise a plain RuntimeError, and so does a failed `new` in C++.
OUT_OF_MEMORY_TEXTS = ("DefaultCPUAllocator", "out of memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that an allocation failed, on any device, in torch, numpy or the system."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return type(error) is RuntimeError and any(text in str(error) for text in OUT_OF_MEMORY_TEXTS)


class Runtime:
    """Owns one worker's device: how much memory it has, how tensors get there, and which sizes suit it.

    This class serves any device that uses the machine's own memory. Each backend's runtime derives from it.
    """

    ample_token_budget = 1024  # past this, a larger micro-batch is no faster
    ample_activation_bytes: int | None = None  # nor is it past this, since each token of a large model is more work
    cached_micro_batches = 0  # how many micro-batches of the sampler's activations to keep for the update
    reserves_gradients = False  # whether gradients keep their memory for the whole run, even while sampling
    trial_operations = math.inf  # the most arithmetic that `check` plans for a step, before it has timed one
    page_size = 16  # of the KV cache, in nodes

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @staticmethod
    def fastest_dtype() -> torch.dtype:
        """Return the narrowest floating-point dtype that this kind of device is fast at."""
        return torch.float32

    def total_memory(self) -> int:
        """Return this worker's share of the device's memory, in bytes."""
        return host_memory().total // _local_workers()

    def free_memory(self) -> int:
        """Return how many more bytes this worker may plan to use, leaving some for other programs."""
        return host_memory().available // 2 // _local_workers()  # other programs need the rest

    def memory_limit(self) -> int:
        """Return the most bytes that this worker could get, with none left for other programs."""
        return host_memory().with_swap // _local_workers()

    def peak_memory(self) -> int:
        """Return the most bytes that this worker has taken from the device so far."""
        return int(psutil.Process().memory_info().rss)  # the allocator keeps what it has been given

    def release_memory(self) -> None:
        """Give the device back the memory that the allocator holds unused."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate a large tensor of zeros for a cache, which lasts for many steps and may be used only in part."""
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def resize_cache(self, cache: Tensor, rows: int) -> Tensor:
        """Return the cache cut to this many rows, or extended to them with zeros. With 0 rows, it takes no memory."""
        resized = self.allocate_cache((rows, *cache.shape[1:]), cache.dtype)
        resized[: len(cache)] = cache[:rows]
        return resized

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Copy an array to the device without waiting for it. On the CPU, the tensor shares the array's memory."""
        return torch.from_numpy(array).to(self.device)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Start copying a tensor to the host, and return a function that waits for that copy alone and returns it."""
        return tensor.cpu().numpy

    def synchronize(self) -> None:
        """Wait until the device has done all the work that is queued on it."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def padded_size(self, size: int) -> int:
        """Round up a pass's number of tokens or rows, if the device compiles anew for each shape.

        Here it is unchanged.
        """
        return size


def _local_workers() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
