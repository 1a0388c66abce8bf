"""Turns a script's data sets into tables whose rows mean what they would mean to TRL."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import datasets
import numpy as np

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.data.layouts.columns import IMAGE_COLUMNS, PAIR, require_column
from grouptune.data.sources.table import Table
from grouptune.trl.configs.classes import Config
from grouptune.trl.data_utils import maybe_extract_prompt

PAIRS_IN_A_BLOCK = 1000  # as in TRL, a block gives all its chosen answers and then all its rejected ones

Formatter = Callable[[dict[str, Any]], str]


def table_of(dataset: Any, name: str, most: int | None = None) -> Table:
    """Wrap a Dataset or a list of rows in a table. Of a streamed data set, only the first `most` rows are read."""
    features = (dataset.features or {}) if isinstance(dataset, datasets.Dataset | datasets.IterableDataset) else None
    if isinstance(dataset, datasets.IterableDataset):
        dataset = list(islice(dataset, most))
    elif isinstance(dataset, datasets.Dataset) and dataset.format["type"] not in (None, "custom"):
        dataset = dataset.with_format(None)
    if isinstance(dataset, dict | str) or not hasattr(dataset, "__len__"):
        raise InputError(f"{name} must be a Dataset, an IterableDataset or a list, not {type(dataset).__name__}")
    return Table(name, dataset, lambda row: row, first_number=0, kept=range(len(dataset)), arrow_features=features)


def supervised_table(table: Table, args: Config, formatting_func: Formatter | None) -> tuple[Table, str]:
    """Return the table with only the columns that TRL's SFT reads, and the value of `data.train_on` for them."""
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


def labelled_table(table: Table, seed: int | None) -> Table:
    """Split any preference pairs into a good row and a bad one, for KTO. With a `seed`, shuffle the rows once."""
    if {*PAIR} <= {*table.columns}:
        table = _unpaired(table)
    if seed is None:
        return table
    return replace(table, kept=[table.kept[n] for n in np.random.default_rng(seed).permutation(len(table))])


def _unpaired(pairs: Table) -> Table:
    blocks = (range(len(pairs))[start : start + PAIRS_IN_A_BLOCK] for start in range(0, len(pairs), PAIRS_IN_A_BLOCK))
    records: Sequence[tuple[int, bool]] = [(row, good) for block in blocks for good in (True, False) for row in block]

    def marked(record: tuple[int, bool]) -> Row:
        row, is_good = dict(pairs[record[0]]), record[1]
        row |= maybe_extract_prompt(row)
        chosen, rejected = (row.pop(name) for name in PAIR)
        return row | {"completion": chosen if is_good else rejected, "label": is_good}

    return Table(pairs.name, records, marked, kept=range(len(records)), numbers=[row for row, _ in records])
