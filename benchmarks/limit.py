"""The least time that a step could take on this machine. Attention and all but matrix products count as free."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from transformers import AutoConfig, AutoModel
from workloads import TEACHER, Workload

from grouptune.backends.backend import Backend


@dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float  # in bytes a second
    bytes_per_weight: int

    @classmethod
    def measure(cls, backend: Backend) -> "Machine":
        device, dtype = backend.device, backend.dtype

        def fastest(work: Callable[[], object]) -> float:
            times = []
            for _ in range(20):
                start = time.perf_counter()
                work()
                backend.runtime.synchronize()
                times.append(time.perf_counter() - start)
            return min(times)

        size = 2048 if device.type == "cpu" else 8192
        square, block = torch.randn((size, size), device=device).to(dtype), torch.ones(2**27, device=device)
        seconds = min(fastest(lambda: square @ square.T), fastest(lambda: backend.kernels.linear(square, square, None)))
        return cls(2 * size**3 / seconds, block.nbytes / fastest(block.sum), dtype.itemsize)

    def __str__(self) -> str:
        return f"{self.flops / 1e9:.0f} GFLOP/s, {self.bandwidth / 1e9:.0f} GB/s"

    def least_seconds(self, flops: float, decode_flops: float, weights_read: float) -> float:
        decoding = max(decode_flops / self.flops, weights_read * self.bytes_per_weight / self.bandwidth)
        return (flops - decode_flops) / self.flops + decoding


def work_of(row: dict[str, float], before: dict[str, float], workload: Workload) -> dict[str, float]:
    """From two rows of the log. A product costs 2 for each weight and token, and its backward pass twice that."""
    trunk, head, tower = _weights(workload.model)
    episodes = workload.episodes_per_step
    distinct = (row["num_tokens"] - before["num_tokens"] - episodes) * (1 - row["frac_tokens_shared"])
    sampled = min(distinct, episodes * row.get("completions/mean_length", 0))
    # In DPO, sharing saves about one copy of each prompt. The head runs on the other distinct tokens.
    prompts = (row["num_tokens"] - before["num_tokens"] - episodes) * row["frac_tokens_shared"]
    scored = distinct - prompts if workload.method == "dpo" else sampled or distinct
    forward = 2 * (trunk * distinct + head * scored + tower * workload.prompts_per_step)
    teacher_trunk, teacher_head, _ = _weights(TEACHER) if workload.method == "distill" else (0, 0, 0)
    passes = (2 if workload.has_lora else 3) + bool(workload.beta)  # frozen weights have no gradient
    return {
        "flops": forward * passes + 2 * (teacher_trunk * distinct + teacher_head * scored),
        "decode_flops": 2 * (trunk + head) * sampled,
        "weights_read": (trunk + head) * row.get("completions/max_length", 0),
    }


@cache
def _weights(name: str) -> tuple[int, int, int]:
    """Of the language model's layers, of its head, and of the tower times an image's patches."""
    config = AutoConfig.from_pretrained(name)
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    with torch.device("meta"):
        trunk = AutoModel.from_config(text).num_parameters(exclude_embeddings=True)
        tower = AutoModel.from_config(vision).num_parameters(exclude_embeddings=True) if vision else 0
    return trunk, text.vocab_size * text.hidden_size, tower and tower * (vision.image_size // vision.patch_size) ** 2
