"""A size that halves when the device runs out of memory."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from grouptune.redaction import warn_of

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Budget:
    size: int
    wording: str = "{:,}"

    def __str__(self) -> str:
        return self.wording.format(self.size)

    def fit(self, work: Callable[[int], T], undo: Callable[[], None] = lambda: None) -> T:
        """Repeats `work` with half the size until it fits. The size stays there."""
        while True:
            try:
                return work(self.size)
            except torch.OutOfMemoryError:
                if self.size == 1:
                    raise
            # Only here, outside the handler, has the traceback let go of the tensors.
            undo()
            gc.collect()
            torch.cuda.empty_cache()
            self.size //= 2
            warn_of(log, f"The device ran out of memory. Trying again with {self}.")
