"""Compiles and loads the kernels."""

import ctypes
import hashlib
import logging
import os
import re
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HOME
from torch import Tensor

from grouptune.errors import first_line

log = logging.getLogger(__name__)

PANEL = 64  # every width that a kernel sees is a multiple of this
FOLDER = Path(HF_HOME) / "grouptune" / "kernels"
SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# The library then uses the OpenMP threads that torch has loaded.
FLAGS = ["-O3", "-shared", "-fPIC", "-fopenmp", "-mfma", *(f"-mavx512{part}" for part in ("bw", "dq", "vl", "bf16"))]


def fits(*tensors: Tensor) -> bool:
    """Whether the kernels can read these."""
    return all(t.dtype == torch.bfloat16 and t.is_cpu and not t.shape[-1] % PANEL for t in tensors) and bool(kernels())


@cache
def kernels() -> Any:
    """None where they cannot run, and with AMX, whose products in oneDNN are faster."""
    is_suited = sys.platform == "linux" and torch.cpu._is_avx512_bf16_supported()
    if not is_suited or torch.cpu._is_amx_tile_supported() or os.environ.get("GROUPTUNE_KERNELS") == "0":
        return None
    texts = [source.read_text() for source in SOURCES]
    file = FOLDER / f"{hashlib.sha256(repr((texts, FLAGS)).encode()).hexdigest()[:32]}.so"
    try:
        if not file.exists():
            _compile(file)
        library = ctypes.CDLL(str(file))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "").strip().partition("\n")[0] or first_line(error)
        log.warning(f"The CPU kernels need a C compiler with OpenMP, such as gcc ({cause}). Steps are slower without.")
        return None
    for name, parameters in re.findall(r"^void (\w+)\(([^)]*)\)", "".join(texts), re.MULTILINE):
        getattr(library, name).argtypes = [_c_type(parameter) for parameter in parameters.split(",")]
    return library


def _compile(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:  # several workers may be at it
        built, sources = Path(folder) / file.name, [source for source in SOURCES if source.suffix == ".c"]
        compiler = shlex.split(os.environ.get("CC") or "cc")
        subprocess.run([*compiler, *FLAGS, *sources, "-o", built, "-lm"], check=True, capture_output=True, text=True)
        built.replace(file)


def _c_type(parameter: str) -> Any:
    return (
        ctypes.c_void_p
        if "*" in parameter
        else {"long": ctypes.c_long, "double": ctypes.c_double}[parameter.split()[0]]
    )
