"""How the libraries should behave around a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import torch
import transformers

from grouptune.errors import TrainingError


@contextmanager
def running() -> Iterator[None]:
    """Hide their progress bars, which would break up ours, and explain a lack of memory."""
    libraries = [module for module in (datasets.logging, transformers.logging) if module.is_progress_bar_enabled()]
    for library in libraries:
        library.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The device ran out of memory. Lower run.token_budget or sampling.batch_size, "
            "or set run.activation_checkpointing."
        ) from error
    finally:
        for library in libraries:
            library.enable_progress_bar()
