"""Provides the context in which every public call that loads a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from grouptune.backends.reference.runtime import is_out_of_memory
from grouptune.core.errors import TrainingError
from grouptune.core.libraries import explaining_full_disk, quiet_libraries


@contextmanager
def running() -> Iterator[None]:
    """Hide the libraries' progress bars, and turn a lack of memory or disk into a TrainingError with advice."""
    try:
        with quiet_libraries(), explaining_full_disk():
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            "The device ran out of memory. Set run.activation_checkpointing, train an adapter, or shard over more "
            "workers. A sharded run may also need a lower run.token_budget."
        ) from error
