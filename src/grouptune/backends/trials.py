"""Makes choices by timing, once for each machine, and stores them because a resumed run must choose the same."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from grouptune.backends.backend import Backend

T = TypeVar("T")

CHOICES_FOLDER = Path(HF_HOME) / "grouptune" / "products"
WIDTH, INNER_WIDTH = 768, 2048  # of a small model
DECODED_ROWS, DECODED_TOKENS, UPDATED_TOKENS = 32, 16, 512


def remembered(subject: object, trial: Callable[[], T]) -> T:
    """Return the stored result of `trial` on this machine, running it the first time.

    Raise OSError if storing fails.
    """
    key = repr(((torch.cpu.get_capabilities().get("cpu_name"), torch.__version__), subject))
    file = CHOICES_FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            return json.loads(file.read_text())
        file.write_text(json.dumps(result := trial()))
        return result


def best_seconds(backend: Backend, work: Callable[[], object], timings: int = 2) -> float:
    """Return the shortest time that `work` takes after a first run, which compiles and captures."""
    times = []
    for _ in range(1 + timings):
        backend.runtime.synchronize()
        start = time.perf_counter()
        work()
        backend.runtime.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def step_seconds(backend: Backend) -> float:
    """Time a backend on a small model's feed-forward layer, as it decodes 512 tokens and trains on them."""

    def filled(*shape: int) -> torch.Tensor:
        return torch.full(shape, 0.01, dtype=backend.dtype, device=backend.device, requires_grad=True)

    norm, gate, up, down = filled(WIDTH), *(filled(INNER_WIDTH, WIDTH) for _ in "gu"), filled(WIDTH, INNER_WIDTH)

    def layer(tokens: int) -> torch.Tensor:
        kernels = backend.kernels
        normed = kernels.rms_norm(filled(tokens, WIDTH), norm, 1e-6, 0.0)
        gated = kernels.swiglu(kernels.linear(normed, gate, None), kernels.linear(normed, up, None))
        return kernels.linear(gated, down, None).sum()

    def step() -> None:
        with torch.no_grad():
            for _ in range(DECODED_TOKENS):
                layer(DECODED_ROWS).item()
        with torch.enable_grad():
            layer(UPDATED_TOKENS).backward()

    return best_seconds(backend, step)
