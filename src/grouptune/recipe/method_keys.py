"""Refuse a key that the recipe's method does not read, because setting it would do nothing."""

import logging

from grouptune.core.errors import InputError
from grouptune.core.tasks import naming_task
from grouptune.methods.settings import METHODS
from grouptune.recipe.settings import Recipe

log = logging.getLogger(__name__)


def check_method_keys(recipe: Recipe) -> None:
    """Raise InputError if the recipe sets a key that only other methods read, or warn if its method tolerates that."""
    for name, task in recipe.by_task.items():
        with naming_task(name):
            _check_task_keys(task)


def _check_task_keys(recipe: Recipe) -> None:
    spec = recipe.method_spec
    for key in sorted({key for other in METHODS for key in other.keys_read} - spec.keys_read):
        table, _, name = key.rpartition(".")
        section = getattr(recipe, table) if table else recipe
        if name in section.model_fields_set and getattr(section, name) != type(section).model_fields[name].default:
            readers = "; ".join(str(other) for other in METHODS if key in other.keys_read)
            message = f"{key} does nothing for the method {spec}. It is for: {readers}"
            if key not in spec.tolerated and table not in spec.tolerated:
                raise InputError(message)
            log.warning(message)
