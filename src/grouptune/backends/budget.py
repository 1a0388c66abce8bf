"""A size that halves when the device runs out of memory."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from grouptune.backends.protocol import Backend
from grouptune.core.redaction import warn_redacted

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Budget:
    size: int
    wording: str = "{:,}"

    def __str__(self) -> str:
        return self.wording.format(self.size)

    def fit(self, backend: Backend, work: Callable[[int], T], undo: Callable[[], None] = lambda: None) -> T:
        """Call `work` with the size, and after each lack of memory `undo` it and try half. The size stays there."""
        while True:
            try:
                return work(self.size)
            except Exception as error:
                if self.size == 1 or not backend.is_out_of_memory(error):
                    raise
            # Only here, outside the handler, has the traceback let go of the tensors.
            undo()
            gc.collect()
            backend.release_memory()
            self.size //= 2
            warn_redacted(log, f"The device ran out of memory. Trying again with {self}.")
