"""A script's data sets -> tables whose rows mean what they would mean to TRL."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import datasets

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.data.layouts.columns import IMAGE_COLUMNS, require_column
from grouptune.data.sources.table import Table
from grouptune.trl.configs import SFTConfig

Formatter = Callable[[dict[str, Any]], str]


def table_of(dataset: Any, name: str, most: int | None = None) -> Table:
    """A Table of a Dataset or a list of rows, or of the first `most` rows of a streamed data set."""
    features = (dataset.features or {}) if isinstance(dataset, datasets.Dataset | datasets.IterableDataset) else None
    if isinstance(dataset, datasets.IterableDataset):
        dataset = list(islice(dataset, most))
    elif isinstance(dataset, datasets.Dataset) and dataset.format["type"] not in (None, "custom"):
        dataset = dataset.with_format(None)
    if isinstance(dataset, dict | str) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"{name} must be a Dataset, an IterableDataset or a list of rows, not {type(dataset).__name__}"
        )
    return Table(
        name, dataset, decode=lambda row: row, first_number=0, kept=range(len(dataset)), arrow_features=features
    )


def supervised_table(table: Table, args: SFTConfig, formatting_func: Formatter | None) -> tuple[Table, str]:
    """The table with only the columns that TRL would read, and the recipe's `data.train_on` for them."""
    columns = table[0].keys() if len(table) else set[str]()
    kept, train_on = ["tools", "chat_template_kwargs"], "assistant" if args.assistant_only_loss else "auto"
    kept += ["label"] * (bool(columns) and isinstance(table[0].get("label"), bool))  # a bad answer is not taught
    read: Callable[[Row], Row]
    if "input_ids" in columns:
        is_pair = {"prompt", "completion"} <= columns
        completion_only = is_pair if args.completion_only_loss is None else args.completion_only_loss
        masks = ["assistant_masks", *["completion_mask"] * completion_only]
        read, train_on = _column_selector("input_ids", *(["labels"] if "labels" in columns else masks)), "auto"
    elif formatting_func:
        if args.completion_only_loss:
            raise InputError("formatting_func gives plain text, which has no completion for completion_only_loss")
        read = lambda row: {"text": formatting_func(dict(row))}  # noqa: E731
    elif {"prompt", "completion"} <= columns:
        read = _column_selector("prompt", "completion", *kept)
        if args.completion_only_loss is False and args.assistant_only_loss:
            read = lambda row: {**_column_selector(*kept)(row), "messages": row["prompt"] + row["completion"]}  # noqa: E731
        elif args.completion_only_loss is False:
            train_on = "all"
    elif column := next((name for name in ("conversations", "messages") if name in columns), None):
        read = lambda row: {**_column_selector(*kept)(row), "messages": row.get(column)}  # noqa: E731
    else:
        require_column(table, "answers", args.dataset_text_field, "SFT without messages, or a prompt and a completion,")
        read = lambda row: {"text": row.get(args.dataset_text_field)}  # noqa: E731
    return replace(table, decode=lambda row: {**_column_selector(*IMAGE_COLUMNS)(row), **read(row)}), train_on


def _column_selector(*columns: str) -> Callable[[Row], Row]:
    return lambda row: {column: row[column] for column in columns if column in row}
