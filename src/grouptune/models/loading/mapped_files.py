"""Keeps the memory of reading a model small. Linux counts a mapped file's pages as the process's until it is closed."""

import ctypes
import mmap
import sys
from functools import cached_property

import psutil
from torch import Tensor

LARGE_BYTES = 2**18  # the pages of smaller weights are not worth unmapping


class MappedFiles:
    """Unmaps the pages of weights that have been read. Create it once their files are mapped."""

    def release(self, weight: Tensor) -> None:
        """Unmap the weight's pages if they are a file's. Changes to its values are then lost."""
        if sys.platform != "linux" or weight.nbytes < LARGE_BYTES or not weight.is_cpu or not weight.is_contiguous():
            return
        first, end = weight.data_ptr(), weight.data_ptr() + weight.nbytes
        if any(low <= first and end <= high for low, high in self._addresses):  # a file's pages can be read again
            first, end = first + -first % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)

    @cached_property
    def _addresses(self) -> list[list[int]]:
        files = (each for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith("/"))
        return [[int(address, 16) for address in each.addr.split("-")] for each in files]
