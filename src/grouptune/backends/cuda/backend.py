"""The `Backend` for NVIDIA GPUs. Given the CPU as its device, it runs the same plans without compiling or capturing."""

from collections.abc import Callable, Sequence

import torch

from grouptune.backends.cuda.attention import BLOCK, FlexPlan, PagedPlan
from grouptune.backends.protocol import AttentionPlan, DecodePlan, FastPath
from grouptune.backends.reference.backend import ReferenceBackend
from grouptune.tree.prefix_tree import Run

LEAST_CAPTURED_ROWS = 8


class CudaBackend(ReferenceBackend):
    ample_token_budget = 16384
    page_size = BLOCK

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.fast_paths = (FastPath.ATTENTION, FastPath.CAPTURE)

    @staticmethod
    def fastest_dtype() -> torch.dtype:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def free_memory(self) -> int:
        self.release_memory()
        return torch.cuda.mem_get_info(self.device)[0]

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        if FastPath.ATTENTION in self.fast_paths and not from_cache:
            return FlexPlan(runs, self.device)
        return super().plan_attention(runs, from_cache)

    def captured_rows(self, rows: int) -> int | None:
        """Powers of two, because each size costs a compilation."""
        return max(LEAST_CAPTURED_ROWS, 1 << (rows - 1).bit_length()) if FastPath.CAPTURE in self.fast_paths else None

    def plan_decoding(self, rows: int, longest_path: int, nodes: int) -> DecodePlan:
        return PagedPlan(rows, nodes, self.device)

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        if self.device.type != "cuda":
            return step
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()  # torch asks for a warm-up on another stream
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own
            step()
        return graph.replay
