"""An NVIDIA GPU with PyTorch's own kernels, which is all there is where Triton is not installed."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.backends.reference.backend import ReferenceBackend


class PlainCudaBackend(ReferenceBackend):
    ample_token_budget = 16384

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        # On Hopper SDPA prefers cuDNN, which builds a plan for every new length. The switch is for the whole process,
        # because a checkpointed block must choose the same kernel again in its backward pass.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @staticmethod
    def fastest_dtype() -> torch.dtype:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def memory_limit(self) -> int:
        # What this process holds, such as a notebook's last model, may yet be freed.
        return self.free_memory() + torch.cuda.memory_allocated(self.device)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def upload(self, array: NDArray[Any]) -> Tensor:
        # A copy from ordinary memory would wait for all that is queued on the device.
        staged = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, pin_memory=self.device.type == "cuda")
        return staged.copy_(torch.from_numpy(array)).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        if not tensor.is_cuda:
            return super().download(tensor)
        staged, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()  # torch stages it in pinned memory
        arrived.record()

        def wait() -> NDArray[Any]:
            arrived.synchronize()
            return staged.numpy()

        return wait
