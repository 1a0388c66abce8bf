"""What surrounds every public call: quiet libraries, and plain words for a lack of memory or disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import transformers
from safetensors import SafetensorError

from grouptune.backends.reference.backend import is_out_of_memory
from grouptune.core.errors import NO_ROOM, TrainingError


@contextmanager
def running() -> Iterator[None]:
    """Hide the libraries' progress bars, which would break up ours, and explain a lack of memory or disk."""
    libraries = [module for module in (datasets.logging, transformers.logging) if module.is_progress_bar_enabled()]
    for library in libraries:
        library.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise TrainingError(
                "The device ran out of memory. Set run.activation_checkpointing, train an adapter, or shard over more "
                "workers. A sharded run may also need a lower run.token_budget."
            ) from error
        # The writers of weights and tokenizers give the system's error as text only.
        is_writing = isinstance(error, OSError | SafetensorError) or type(error) is Exception
        if is_writing and (cause := next((text for text in map(os.strerror, NO_ROOM) if text in str(error)), None)):
            raise TrainingError(f"{cause}. The checkpoints so far are whole: make room, and run it again.") from error
        raise
    finally:
        for library in libraries:
            library.enable_progress_bar()
