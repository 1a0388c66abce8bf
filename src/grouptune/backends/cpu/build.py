"""Compiles the kernels: one shared library for each instruction set and dtype.

The wheel's build hook runs this file where nothing is installed, so it imports the standard library only. Run as a
script, it compiles for this machine's architecture into the checkout.
"""

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SOURCE_FOLDER = Path(__file__).with_name("kernels")
LIBRARY_FOLDER = Path(__file__).with_name("compiled")
FLAGS = ("-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno")
DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True)
class InstructionSet:
    """Describes one kind of processor that the kernels are built for: how to detect it, and the compiler's flags."""

    name: str
    machines: tuple[str, ...]  # as `platform.machine()` calls them
    capabilities: tuple[str, ...]  # as `torch.cpu.get_capabilities()` calls them
    flags: tuple[str, ...]


_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
_AVX512_FLAGS = ("-DLANES=16", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_VNNI, _VNNI_FLAGS = (*_AVX512, "avx512_vnni"), (*_AVX512_FLAGS, "-mavx512vnni")
_AVX2, _AVX2_FLAGS = ("avx2", "fma3"), ("-DLANES=8", "-mavx2", "-mfma")
_X86, _ARM = ("x86_64",), ("aarch64", "arm64")
INSTRUCTION_SETS = (  # the fastest first
    InstructionSet("AVX512-BF16", _X86, (*_VNNI, "avx512_bf16"), (*_VNNI_FLAGS, "-mavx512bf16")),
    InstructionSet("AVX512-VNNI", _X86, _VNNI, _VNNI_FLAGS),
    InstructionSet("AVX-512", _X86, _AVX512, _AVX512_FLAGS),
    InstructionSet("AVX-VNNI", _X86, (*_AVX2, "avx_vnni"), (*_AVX2_FLAGS, "-mavxvnni")),
    InstructionSet("AVX2", _X86, _AVX2, _AVX2_FLAGS),
    InstructionSet("NEON-DOT", _ARM, ("neon", "dot"), ("-DLANES=4", "-march=armv8.2-a+dotprod")),
    InstructionSet("NEON", _ARM, ("neon",), ("-DLANES=4",)),
)


class BuildError(Exception):
    """Says that a library could not be built, because the compiler is missing or has failed."""


@cache
def source_digest() -> str:
    """Return a hash of the C sources and flags. It is in each library's name, so a stale one is never loaded."""
    sources = b"".join(file.read_bytes() for file in sorted(SOURCE_FOLDER.glob("*.[ch]")))
    return hashlib.sha256(sources + repr((FLAGS, INSTRUCTION_SETS)).encode()).hexdigest()[:12]


def library_name(instructions: InstructionSet, dtype: str) -> str:
    """Return the file name of the library that the present sources give for this instruction set and dtype."""
    return f"{instructions.name.lower()}-{dtype}-{source_digest()}.so"


def compile_library(folder: Path, instructions: InstructionSet, dtype: str, compiler: Sequence[str]) -> Path:
    """Compile the kernels for one instruction set and dtype into `folder`, or raise BuildError."""
    file = folder / library_name(instructions, dtype)
    options = [*FLAGS, *instructions.flags, f"-DBF16={int(dtype == 'bfloat16')}", "-o", str(file)]
    sources = map(str, sorted(SOURCE_FOLDER.glob("*.c")))
    try:
        subprocess.run([*compiler, *options, *sources, "-lm"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{instructions.name} in {dtype}: {getattr(error, 'stderr', error)}") from error
    return file


def compile_for_this_machine(folder: Path) -> list[BuildError]:
    """Fill `folder` with the libraries for every instruction set of this architecture, using $CC or cc.

    Returns the failures. An old compiler may lack the newest instructions, and still build the rest.
    """
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("*.so"):
        stale.unlink()
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = [
            pool.submit(compile_library, folder, instructions, dtype, compiler)
            for instructions in INSTRUCTION_SETS
            if platform.machine() in instructions.machines
            for dtype in DTYPES
        ]
    return [error for build in builds if isinstance(error := build.exception(), BuildError)]


if __name__ == "__main__" and (failures := compile_for_this_machine(LIBRARY_FOLDER)):
    raise SystemExit("\n".join(map(str, failures)))
