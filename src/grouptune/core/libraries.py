"""Keeps Hugging Face's libraries quiet during a public call, and explains their errors about a full disk."""

from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import transformers

from grouptune.core.errors import NO_ROOM, InputError, TrainingError, system_error


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the progress bars of datasets and transformers, which would break up grouptune's own."""
    libraries = [module for module in (datasets.logging, transformers.logging) if module.is_progress_bar_enabled()]
    for library in libraries:
        library.disable_progress_bar()
    try:
        yield
    finally:
        for library in libraries:
            library.enable_progress_bar()


@contextmanager
def explaining_full_disk() -> Iterator[None]:
    """Turn any library's error about a full disk or quota into a TrainingError that says what to do."""
    try:
        yield
    except (InputError, TrainingError):
        raise
    except Exception as error:
        if not (refusal := system_error(error)) or refusal.errno not in NO_ROOM:
            raise
        advice = "The checkpoints so far are whole: make room, and run it again."
        raise TrainingError(f"{refusal.strerror}. {advice}") from error
