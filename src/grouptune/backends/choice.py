"""The device, dtype and backend for this machine."""

import os
from importlib.util import find_spec

import torch

from grouptune.backends.cpu.backend import CpuBackend
from grouptune.backends.cuda.device import PlainCudaBackend
from grouptune.backends.mps.backend import MpsBackend
from grouptune.backends.protocol import Backend
from grouptune.backends.reference.backend import ReferenceBackend
from grouptune.backends.trials import remembered, step_seconds
from grouptune.core.errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    """The device that `model.device` names. For "auto", an NVIDIA GPU, or else the faster of Apple's GPU and the CPU.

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
    """The dtype that `model.dtype` names. For "auto", the narrowest that the device is fast at."""
    dtype: torch.dtype = _backend_class(device).fastest_dtype() if name == "auto" else getattr(torch, name)
    return dtype


def choose_backend(device: torch.device, dtype_name: str = "auto") -> Backend:
    """With all the fast paths that it has here. They are yet to be verified on the model."""
    return _backend_class(device)(device, choose_dtype(dtype_name, device))


def _is_mps_faster() -> bool:
    def trial() -> bool:
        mps, cpu = (step_seconds(choose_backend(torch.device(name))) for name in ("mps", "cpu"))
        return mps < cpu

    try:
        return remembered("MPS against the CPU", trial)
    except OSError:
        return trial()


def _backend_class(device: torch.device) -> type[ReferenceBackend]:
    if device.type == "cuda" and find_spec("triton"):  # PyTorch brings it on Linux
        from grouptune.backends.cuda.backend import CudaBackend

        return CudaBackend
    return {"cpu": CpuBackend, "cuda": PlainCudaBackend, "mps": MpsBackend}.get(device.type, ReferenceBackend)
