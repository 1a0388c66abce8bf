"""Manages a GPU's memory and the copies to and from it. This module does not need Triton."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.backends.cuda.movable import movable, move
from grouptune.backends.reference.runtime import Runtime


class CudaRuntime(Runtime):
    """Manages one GPU. Its copies do not block the host, and its caches can be resized under a captured step."""

    ample_token_budget = 16384
    page_size = 32

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # On Hopper SDPA prefers cuDNN, which builds a plan for every new length. The switch is for the whole process,
        # because a checkpointed block must choose the same kernel again in its backward pass.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @staticmethod
    def fastest_dtype() -> torch.dtype:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def free_memory(self) -> int:
        return self.memory_limit() - torch.cuda.memory_allocated(self.device)

    def memory_limit(self) -> int:
        # What this process holds, such as a notebook's last model, may yet be freed.
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return movable(super().allocate_cache(shape, dtype))

    def resize_cache(self, cache: Tensor, rows: int) -> Tensor:
        move(cache, super().resize_cache(cache, rows))
        return cache

    def upload(self, array: NDArray[Any]) -> Tensor:
        # A copy from ordinary memory would wait for all that is queued on the device.
        staged = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, pin_memory=self.device.type == "cuda")
        return staged.copy_(torch.from_numpy(array)).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        staged, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()  # torch stages it in pinned memory
        arrived.record()

        def wait() -> NDArray[Any]:
            arrived.synchronize()
            return staged.numpy()

        return wait
