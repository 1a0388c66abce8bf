"""Generate rows with the tasks of reasoning-gym."""

import dataclasses
import importlib.util
import logging
import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError, first_line, suggestion

log = logging.getLogger(__name__)

# Some tasks read files when their data set is made, and others make all its entries at once. So sets are small.
SEEDS_PER_SET = 64
# These draw from sets of strings, whose order differs from one process to the next.
HASH_DEPENDENT_TASKS = ("isomorphic_strings", "polynomial_multiplication", "ransom_note", "word_ladder")


def gym_task(task: str, options: Mapping[str, Any]) -> Callable[[int], Row]:
    """Return a function that makes a reasoning-gym task's row from a seed. `options` go into the task's config."""
    if importlib.util.find_spec("reasoning_gym") is None:
        raise InputError(f"the task {task!r} needs reasoning-gym: install grouptune with the extra 'reasoning-gym'")
    from reasoning_gym.factory import DATASETS, create_dataset

    if task not in DATASETS:
        raise InputError(f"reasoning-gym has no task {task!r}. {suggestion(task, DATASETS)}")
    known = [field.name for field in dataclasses.fields(DATASETS[task][1]) if field.name not in ("seed", "size")]
    if unknown := sorted(options.keys() - known):
        raise InputError(f"data.source_kwargs: {task} has no option {unknown[0]!r}. {suggestion(unknown[0], known)}")

    if task in HASH_DEPENDENT_TASKS and not os.environ.get("PYTHONHASHSEED", "").isdigit():
        log.warning(f"The rows of {task} differ between processes. To resume or use workers, set PYTHONHASHSEED=0.")

    @lru_cache(1)
    def entries_from(first_seed: int) -> Any:
        return create_dataset(task, seed=first_seed, size=SEEDS_PER_SET, **options)

    try:
        entries_from(0)
    except (AssertionError, TypeError, ValueError) as error:  # a config is validated by assertions
        raise InputError(f"data.source_kwargs: {task} refuses these options: {first_line(error)}") from None

    def row(seed: int) -> Row:
        place = seed % SEEDS_PER_SET  # an entry is drawn from its set's seed plus its index
        return {**entries_from(seed - place)[place], "task": task, "options": dict(options)}

    return row
