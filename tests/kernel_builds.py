"""Builds of the kernels that this processor cannot run as they are shipped."""

import ctypes
import platform
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import torch

from grouptune.backends.cpu import build
from grouptune.backends.cpu.library import Library, usable_instruction_sets

CROSS_COMPILER, QEMU = ["aarch64-linux-gnu-gcc"], ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
# AVX-512's vectors and tiles, which the compiler splits to fit any processor.
WIDE = "16 lanes"
EMULATED = (
    ["NEON under qemu", "NEON-DOT under qemu", WIDE, f"{WIDE}, with guard pages", "native, with guard pages"]
    if platform.system() == "Linux"
    else [WIDE]
)


class ServedLibrary(Library):
    """Sends each call to kernel_server.c."""

    def __init__(self, command, instructions, dtype):
        self.instructions, self.dtype = instructions, dtype
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, kernel, *arguments):
        request, tensors = [struct.pack("64sq", kernel.encode(), len(arguments))], []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                assert argument.is_contiguous()
                tensors.append(argument)
                request += [
                    struct.pack("qq", 2, argument.nbytes),
                    ctypes.string_at(argument.data_ptr(), argument.nbytes),
                ]
            else:
                request.append(
                    struct.pack("qd", 1, argument)
                    if isinstance(argument, float)
                    else struct.pack("qq", 0, argument or 0)
                )
        self.server.stdin.write(b"".join(request))
        self.server.stdin.flush()
        assert self.server.stdout.read(1) == b"\1", f"{kernel} failed"
        for tensor in tensors:
            ctypes.memmove(tensor.data_ptr(), self.server.stdout.read(tensor.nbytes), tensor.nbytes)


def emulated_library(name, dtype, folder):
    instructions, compiler, launcher = usable_instruction_sets()[0], ["cc"], []
    if name.startswith(WIDE):
        narrowest = usable_instruction_sets()[-1]
        instructions = replace(narrowest, name=WIDE, flags=("-DLANES=16", *narrowest.flags[1:], "-Wno-psabi"))
    elif name.startswith("NEON"):
        instructions = next(each for each in build.INSTRUCTION_SETS if each.name == name.split()[0])
        compiler, launcher = CROSS_COMPILER, QEMU
    folder = folder / instructions.name
    file = folder / build.library_name(instructions, dtype_name := str(dtype).removeprefix("torch."))
    if not file.exists():
        folder.mkdir(exist_ok=True)
        build.compile_library(folder, instructions, dtype_name, compiler)
    if name == WIDE:
        return Library(file, instructions, dtype)
    subprocess.run(
        [*compiler, Path(__file__).with_name("kernel_server.c"), "-o", folder / "server", "-ldl"], check=True
    )
    return ServedLibrary([*launcher, folder / "server", file], instructions, dtype)
