"""Represents SFT rows as token ids and labels, for scripts to read and for the options that cut or collate them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grouptune.core.errors import InputError
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.layouts.token_rows import IGNORED_LABEL
from grouptune.data.sources.table import Table

WRAPPED_TOGETHER = 1000  # rows that are joined and then cut, as in TRL. Their last piece may be short
# The keys that a text collator may return. Those for positions and boundaries are ignored, as it gets one row.
TEXT_INPUTS = ("input_ids", "labels", "attention_mask", "position_ids", "token_type_ids", "cu_seq_lens", "max_length")

TokenRow: TypeAlias = NDArray[np.int32]  # [2, tokens]: the ids and the labels
Collator = Callable[[list[Any]], Mapping[str, Any]]


def token_rows(examples: SupervisedExamples, max_length: int | None = None) -> Iterator[tuple[int, TokenRow]]:
    """Yield the token ids and labels of each training sequence, with the index of the row that it came from."""
    for index in examples.table.indices():
        for episode in examples.episodes(index, max_length):
            if episode.images:
                raise InputError(
                    f"{examples.table.place(index)}: a row with an image cannot be made of token ids alone"
                )
            row = np.array([episode.tokens, [IGNORED_LABEL] * len(episode.tokens)], dtype=np.int32)
            first = [0] if episode.loss_positions[0] == 1 else []  # TRL labels the first token of a whole text
            trained = [*first, *episode.loss_positions]
            row[1, trained] = row[0, trained]
            yield index, row


def as_columns(row: TokenRow) -> dict[str, list[int]]:
    return {"input_ids": row[0].tolist(), "labels": row[1].tolist()}


def table_of_token_rows(name: str, rows: Iterable[TokenRow]) -> Table:
    kept = list(rows)
    return Table(name, kept, decode=as_columns, unit="sequence", first_number=0, kept=range(len(kept)))


def split(rows: Iterable[TokenRow], length: int) -> Iterator[TokenRow]:
    """Cut each row of tokens into pieces of at most `length` tokens."""
    return (row[:, start : start + length] for row in rows for start in range(0, row.shape[1], length))


def wrapped(rows: Iterable[TokenRow], length: int) -> Iterator[TokenRow]:
    """Join rows of tokens end to end and cut them every `length` tokens, as TRL's "wrapped" packing does."""
    remaining = iter(rows)
    while together := list(islice(remaining, WRAPPED_TOGETHER)):
        yield from split([np.concatenate(together, axis=1)], length)


def collated(collator: Collator, row: Mapping[str, Any]) -> TokenRow:
    """Pass one row through a script's collator, and return the token ids and labels without any padding."""
    batch = collator([dict(row)])
    if others := [key for key in batch if not key.startswith(TEXT_INPUTS)]:
        raise InputError(
            f"data_collator gives {others[0]!r}, and only token ids and labels are supported. For images, leave the "
            "collator out, and give them in an 'image' or 'images' column"
        )
    if "input_ids" not in batch or "labels" not in batch or len(batch["input_ids"]) != 1:
        raise InputError("data_collator must give input_ids and labels, with one sequence for each row")
    both = torch.stack([torch.as_tensor(batch[key][0]).cpu() for key in ("input_ids", "labels")])
    if "attention_mask" in batch:
        both = both[:, torch.as_tensor(batch["attention_mask"][0]).cpu().bool()]
    return both.numpy().astype(np.int32)


@dataclass(frozen=True)
class PaddingCollator:
    """Pads rows into a batch. It is the default `data_collator` for scripts to call; training needs no padding."""

    pad_token_id: int

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        def padded(sequences: Iterable[Sequence[int]], filler: int) -> Tensor:
            return pad_sequence([torch.as_tensor(ids) for ids in sequences], batch_first=True, padding_value=filler)

        return {
            "input_ids": padded((row["input_ids"] for row in rows), self.pad_token_id),
            "labels": padded((row.get("labels", row["input_ids"]) for row in rows), IGNORED_LABEL),
            "attention_mask": padded(([1] * len(row["input_ids"]) for row in rows), 0),
        }
