"""Timing of the stages of a training step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from grouptune.backends.backend import Backend
from grouptune.core.state import Metrics


class Stopwatch:
    """Adds up the seconds spent in each stage of a step, as metrics named `time/STAGE`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.metrics: Metrics = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a block, including the work that it has queued on the device."""
        start = time.perf_counter()
        yield
        self._backend.runtime.synchronize()
        self.metrics[f"time/{name}"] += time.perf_counter() - start
