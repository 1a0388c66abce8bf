"""Chooses the device, the dtype and the backend for this machine."""

import os
from importlib.util import find_spec

import torch

from grouptune.backends.backend import Backend, reference_backend
from grouptune.backends.cpu.backend import cpu_backend
from grouptune.backends.cpu.runtime import CpuRuntime
from grouptune.backends.cuda.cards import Card
from grouptune.backends.cuda.runtime import CudaRuntime
from grouptune.backends.mps.backend import mps_backend
from grouptune.backends.reference.kernels import Kernels
from grouptune.backends.reference.runtime import Runtime
from grouptune.backends.trials import remembered, step_seconds
from grouptune.core.errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    """Return the device that `model.device` names. "auto" is a CUDA GPU, or else the faster of MPS and the CPU.

    Each worker of a machine takes the NVIDIA GPU of its own number.
    """
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and is_alone, "cpu": True}
    if name == "auto" and os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":  # accelerate launch --cpu
        name = "cpu"
    elif name == "auto":
        name = "cuda" if usable["cuda"] else "mps" if usable["mps"] and _is_mps_faster() else "cpu"
    if not usable[name]:
        cause = "workers cannot share it" if name == "mps" and not is_alone else "PyTorch finds no such device here"
        raise InputError(f'model.device is "{name}", but {cause}')
    if name != "cuda":
        return torch.device(name)
    if "LOCAL_RANK" in os.environ:
        if (number := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise InputError(f"there are more workers than the {torch.cuda.device_count()} GPUs of this machine")
        torch.cuda.set_device(number)
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype that `model.dtype` names. For "auto", that is the narrowest that the device is fast at."""
    runtimes: dict[str, type[Runtime]] = {"cpu": CpuRuntime, "cuda": CudaRuntime}
    return runtimes.get(device.type, Runtime).fastest_dtype() if name == "auto" else getattr(torch, name)


def choose_backend(device: torch.device, dtype_name: str = "auto") -> Backend:
    """Return the device's backend with all the fast paths that it has here. They are yet to be checked on a model."""
    dtype = choose_dtype(dtype_name, device)
    if device.type == "cpu":
        return cpu_backend(dtype)
    if device.type != "cuda":
        return (mps_backend if device.type == "mps" else reference_backend)(device, dtype)
    runtime = CudaRuntime(device)
    if not find_spec("triton"):  # PyTorch brings it on Linux
        return Backend(dtype, runtime, Kernels(runtime))
    from grouptune.backends.cuda.backend import cuda_backend

    return cuda_backend(runtime, dtype, Card.of(device))


def _is_mps_faster() -> bool:
    def trial() -> bool:
        mps, cpu = (step_seconds(choose_backend(torch.device(name))) for name in ("mps", "cpu"))
        return mps < cpu

    try:
        return remembered("MPS against the CPU", trial)
    except OSError:
        return trial()
