"""Retries work in smaller pieces when the device runs out of memory."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from grouptune.backends.backend import Backend
from grouptune.backends.reference.runtime import is_out_of_memory
from grouptune.core.redaction import warn_redacted

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Budget:
    """Holds the size of a piece of work, such as the tokens in a micro-batch, and halves it when memory runs out."""

    size: int
    wording: str = "{:,}"
    ample: int | None = None  # a smaller size that is as fast, wherever the work can be cut at no cost

    def __str__(self) -> str:
        return self.wording.format(self.size)

    def fit(self, backend: Backend, work: Callable[[int], T], undo: Callable[[], None] = lambda: None) -> T:
        """Call `work` with the size and return its result.

        If memory runs out, call `undo`, halve the size and retry.
        """
        while True:
            try:
                return work(self.size)
            except Exception as error:
                if self.size == 1 or not is_out_of_memory(error):
                    raise
            # Only here, outside the handler, has the traceback let go of the tensors.
            undo()
            gc.collect()
            backend.runtime.release_memory()
            self.size //= 2
            warn_redacted(log, f"The device ran out of memory. Trying again with {self}.")
