"""The device, dtype and backend for this machine."""

import os
from importlib.util import find_spec

import torch

from grouptune.backends.cpu.backend import CpuBackend
from grouptune.backends.cuda.device import PlainCudaBackend
from grouptune.backends.protocol import Backend
from grouptune.backends.reference.backend import ReferenceBackend
from grouptune.errors import InputError


def choose_device() -> torch.device:
    """A GPU if there is one. Each worker of a machine takes the GPU of its own number."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":  # accelerate launch --cpu
        return torch.device("cpu")
    if not torch.cuda.is_available():
        is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        return torch.device("mps" if torch.backends.mps.is_available() and is_alone else "cpu")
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


def _backend_class(device: torch.device) -> type[ReferenceBackend]:
    if device.type == "cuda" and find_spec("triton"):  # PyTorch brings it on Linux
        from grouptune.backends.cuda.backend import CudaBackend

        return CudaBackend
    return {"cpu": CpuBackend, "cuda": PlainCudaBackend}.get(device.type, ReferenceBackend)
