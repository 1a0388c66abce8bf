"""Remove the nulls that Arrow adds to give all the objects of a column the same keys."""

from collections.abc import Mapping
from typing import Any

import datasets

NEVER_FILLED = datasets.Value("null")


class SparseObject(dict[str, Any]):
    """An object without the keys that Arrow added. They still read as None, for rewards written against `datasets`."""

    added: frozenset[str] = frozenset()

    def __missing__(self, key: str) -> None:
        if key not in self.added:
            raise KeyError(key)


def without_added_nulls(record: Any, features: Mapping[str, Any]) -> Any:
    """Return a record without the nulls that Arrow added to its cells. `features` has the columns' types."""
    if not isinstance(record, Mapping):
        return record
    return {column: _as_written(cell, features.get(column)) for column, cell in record.items()}


def _as_written(value: Any, feature: Any) -> Any:
    if isinstance(feature, datasets.Json):  # stored as text, so nothing was added
        return value
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return [_as_written(item, getattr(feature, "feature", None)) for item in value]
    if not isinstance(value, dict):
        return value
    fields = feature if isinstance(feature, Mapping) else {}
    nulls = frozenset(key for key, item in value.items() if item is None)
    # Arrow never adds a key that is null in every row, so an object with only such nulls was written that way.
    if all(fields.get(key) == NEVER_FILLED for key in nulls):
        return {key: _as_written(item, fields.get(key)) for key, item in value.items()}
    sparse = SparseObject((key, _as_written(item, fields.get(key))) for key, item in value.items() if key not in nulls)
    sparse.added = nulls
    return sparse
