"""Locks a run's folder for all of its workers."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.engine.parallel.workers import Workers
from grouptune.runs.folder import LOCK_FILE, locked


@contextmanager
def locked_for_all(run: Path, workers: Workers) -> Iterator[None]:
    """Hold the lock of the folder `run` on rank 0, and raise InputError unless all workers share that folder."""
    with workers.enter_on_rank_zero(lambda: locked(run)):
        if workers.count > 1:
            _require_shared(run, workers)
        yield


def _require_shared(run: Path, workers: Workers) -> None:
    """Raise InputError unless every worker sees a new file of rank 0's, which a mere copy of the folder lacks."""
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
