"""What depends on the machine: device, precision and memory."""

import ctypes
import os
import platform

import psutil
import torch
from transformers import PreTrainedModel

from grouptune.errors import InputError

# Past these sizes a larger micro-batch is no faster.
CPU_TOKEN_BUDGET = 640
GPU_TOKEN_BUDGET = 16384
MIN_TOKEN_BUDGET = 256
STATE_SHARE = 0.7  # of a device's memory; the rest is for activations, keys and values
TAPE_BUDGETS = 6  # the tape holds this many micro-batches; a token on it takes a third of its activations


def choose_device() -> torch.device:
    """Each worker of a machine takes the GPU of its own number."""
    if not torch.cuda.is_available():
        is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        return torch.device("mps" if torch.backends.mps.is_available() and is_alone else "cpu")
    if "LOCAL_RANK" in os.environ:
        if (number := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise InputError(f"there are more workers than the {torch.cuda.device_count()} GPUs of this machine")
        torch.cuda.set_device(number)
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Ask for the instructions: oneDNN also claims bf16 where it only emulates it, four times slower.
    fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if fast and device.type == "cpu" else torch.float32


def fits_whole(model: PreTrainedModel, device: torch.device, has_reference: bool) -> bool:
    """Whether a worker can hold all of the training state. docs/devices.md counts the bytes."""
    trainable = model.num_parameters(only_trainable=True)
    state = 2 * model.num_parameters() + (16 + 2 * has_reference) * trainable
    if device.type == "cuda":
        return state <= STATE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return state <= STATE_SHARE * psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def spare_memory(model: PreTrainedModel, slices: int = 1) -> int:
    """In bytes, after the gradients and Adam's moments, which are yet to come."""
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(model.device)[0]
    else:
        free = psutil.virtual_memory().available // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(free - 12 * model.num_parameters(only_trainable=True) / slices)


def choose_token_budget(model: PreTrainedModel, dtype: torch.dtype, longest_episode: int, slices: int) -> int:
    """Tokens in a micro-batch, so that its activations take about half of the memory that is left."""
    free, enough = spare_memory(model, slices), GPU_TOKEN_BUDGET if model.device.type == "cuda" else CPU_TOKEN_BUDGET
    config = model.config.get_text_config()
    # A gated transformer layer keeps about 32 values for each hidden unit.
    bytes_per_token = 32 * config.hidden_size * config.num_hidden_layers * dtype.itemsize
    # Long prompts need room for several answers beside them, or every answer would repeat its prompt.
    return int(max(MIN_TOKEN_BUDGET, min(free // 2 // bytes_per_token, max(enough, 2 * longest_episode))))


def tape_capacity(device: torch.device, token_budget: int) -> int:
    """A CPU is short of arithmetic, and a GPU of memory."""
    return TAPE_BUDGETS * token_budget if device.type == "cpu" else 0


def memory_in_use(device: torch.device) -> int:
    """Both allocators keep what they have been given, so this is near the peak so far."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
