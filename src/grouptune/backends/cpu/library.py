"""Loads the compiled kernels that suit this processor, and calls them."""

import ctypes
import logging
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from grouptune.backends.cpu import build
from grouptune.backends.cpu.build import InstructionSet
from grouptune.core.errors import first_line

log = logging.getLogger(__name__)

Argument = Tensor | int | float | None  # a kernel's parameters are pointers, longs and doubles

# While a step is captured, this is called after each kernel, with a function that repeats it and its arguments.
observer: ContextVar[Callable[[Callable[[], object], Sequence[Argument]], None] | None] = ContextVar(
    "observer", default=None
)


class Library:
    """Calls the compiled C kernels of one instruction set, on tensors of one dtype."""

    def __init__(self, file: Path, instructions: InstructionSet, dtype: torch.dtype) -> None:
        self.instructions, self.dtype = instructions, dtype
        self._functions = ctypes.CDLL(str(file))
        torch_core = ctypes.CDLL(torch._C.__file__)  # looking up a name here also searches the libraries that it links
        with suppress(AttributeError):  # a torch without OpenMP
            openmp = torch_core.GOMP_parallel, torch_core.omp_get_thread_num, torch_core.omp_get_num_threads
            self._functions.use_openmp(*openmp)

    def supports(self, *tensors: Tensor | None) -> bool:
        """Return whether each tensor is on the CPU, has the library's dtype and is not empty. None is accepted."""
        return all(t is None or (t.dtype == self.dtype and t.is_cpu and t.numel()) for t in tensors)

    def call(self, kernel: str, *arguments: Argument) -> None:
        """Call a C kernel by name. Tensors must be contiguous, and ints and floats must match its C parameters."""
        function = getattr(self._functions, kernel)
        function.restype = _check_status
        call = partial(function, *map(_to_c, arguments))
        call()
        if observe := observer.get():
            observe(call, arguments)


def _to_c(argument: Argument) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return ctypes.c_long(argument or 0)


def _check_status(succeeded: int) -> None:
    if not succeeded:
        raise MemoryError("a CPU kernel has no room for its buffers")


def usable_instruction_sets() -> list[InstructionSet]:
    """Return the instruction sets that this processor has and ATEN_CPU_CAPABILITY allows, the fastest first."""
    has = torch.cpu.get_capabilities()
    is_capped = has.get("avx512_f") and torch.backends.cpu.get_cpu_capability() == "AVX2"
    usable = [each for each in build.INSTRUCTION_SETS if all(map(has.get, each.capabilities))]
    return [each for each in usable if not is_capped or each.name == "AVX2"]


def open_library(instructions: InstructionSet, dtype: torch.dtype) -> Library:
    """Load the compiled kernels for one instruction set and dtype, or raise OSError."""
    name = build.library_name(instructions, str(dtype).removeprefix("torch."))
    return Library(build.LIBRARY_FOLDER / name, instructions, dtype)


def best_library(dtype: torch.dtype) -> Library | None:
    """Load the fastest kernels for this dtype. Return None if there are none, or if GROUPTUNE_KERNELS is 0."""
    is_wanted = os.environ.get("GROUPTUNE_KERNELS") != "0" and str(dtype).removeprefix("torch.") in build.DTYPES
    return _load_best(dtype) if is_wanted else None


@cache
def _load_best(dtype: torch.dtype) -> Library | None:
    cause = f"there are none for this processor ({platform.system()} on {platform.machine()})"
    for instructions in usable_instruction_sets() if os.name == "posix" else ():
        try:
            return open_library(instructions, dtype)
        except OSError as error:
            if any(build.LIBRARY_FOLDER.glob(f"{instructions.name.lower()}-*-{build.source_digest()}.so")):
                cause = f"they cannot be loaded: {first_line(error)}"
            else:
                cause = "this install has none. Install a wheel, or install again with a C compiler present"
    log.warning(f"Training goes on without the CPU kernels, and is slower, because {cause}.")
    return None
