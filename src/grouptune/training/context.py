"""Provides the contexts in which a public call runs: quiet libraries, joined workers and a locked folder."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grouptune.backends.reference.runtime import is_out_of_memory
from grouptune.core.errors import InputError, TrainingError
from grouptune.core.libraries import explaining_full_disk, quiet_libraries
from grouptune.engine.parallel.workers import Workers, launched_workers, propagating_failures
from grouptune.recipe.settings import Recipe
from grouptune.runs.folder import LOCK_FILE, locked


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


@contextmanager
def on_workers(recipe: Recipe) -> Iterator[Workers]:
    """Join the workers that were launched for a recipe, and stop them all if one fails in this block."""
    with running(), propagating_failures(workers := launched_workers(recipe.model.device)):
        yield workers


@contextmanager
def locked_for_all(run: Path, workers: Workers) -> Iterator[None]:
    """Hold the lock of the folder `run` on rank 0, and raise InputError unless all workers share that folder."""
    with workers.enter_on_rank_zero(lambda: locked(run)):
        if workers.count > 1:
            _require_shared(run, workers)
        yield


def _require_shared(run: Path, workers: Workers) -> None:
    """Raise InputError unless every worker sees a file that rank 0 has just created in the run's folder."""
    marker = workers.on_rank_zero(lambda: run.absolute() / f"{LOCK_FILE}-{uuid.uuid4().hex}")
    workers.on_rank_zero(marker.touch)
    # Listing a folder makes NFS look again. Workers read by their own path, and write by rank 0's.
    sees = workers.gather(all(place.is_dir() and marker.name in os.listdir(place) for place in (run, marker.parent)))
    workers.on_rank_zero(marker.unlink)
    if not all(sees):
        raise InputError(
            f"output_dir {marker.parent} must be on a file system that all machines share, at the same path: "
            f"worker {sees.index(False)} does not see it"
        )
