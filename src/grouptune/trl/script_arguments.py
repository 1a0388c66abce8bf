"""A script's options for its data, and the loading of a mixture of data sets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import datasets

from grouptune.core.errors import InputError, suggestion


@dataclass
class ScriptArguments:
    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False
    ignore_bias_buffers: bool = False


@dataclass
class DatasetConfig:
    """One part of a mixture. The first five fields are arguments of `datasets.load_dataset`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None  # to keep
    fraction: float | None = None  # its share of the mixture, relative to the others'


@dataclass
class DatasetMixtureConfig:
    datasets: list[DatasetConfig] = field(default_factory=list)
    streaming: bool = False
    test_split_size: float | None = None

    def __post_init__(self) -> None:
        known = [item.name for item in fields(DatasetConfig)]
        parts: list[Any] = self.datasets
        if unknown := [key for part in parts if isinstance(part, dict) for key in part if key not in known]:
            raise InputError(f"an entry of datasets has no key {unknown[0]!r}. {suggestion(unknown[0], known)}")
        self.datasets = [DatasetConfig(**part) if isinstance(part, dict) else part for part in parts]


def get_dataset(mixture_config: DatasetMixtureConfig) -> datasets.DatasetDict:
    """The parts one after the other, as the split "train". With `test_split_size`, random rows go to "test"."""
    parts, is_streamed = mixture_config.datasets, mixture_config.streaming
    fractions = [part.fraction for part in parts if part.fraction is not None]
    if not parts:
        raise InputError("the mixture has no datasets")
    if fractions and (len(fractions) < len(parts) or min(fractions) < 0 or not any(fractions)):
        raise InputError("give a fraction to all datasets of the mixture or to none, and a positive one to some")
    if is_streamed and (fractions or mixture_config.test_split_size is not None):
        raise InputError("fraction and test_split_size need the number of rows, which streaming does not give")
    loaded = [_load(part, is_streamed) for part in parts]
    rows = datasets.concatenate_datasets(_in_proportion(loaded, fractions) if fractions else loaded)
    if mixture_config.test_split_size is None:
        return datasets.DatasetDict(train=rows)
    # With a seed, or each worker and each resumed run would hold out other rows.
    return rows.train_test_split(test_size=mixture_config.test_split_size, seed=0)


def _load(part: DatasetConfig, streaming: bool) -> Any:
    rows = datasets.load_dataset(part.path, part.name, part.data_dir, part.data_files, part.split, streaming=streaming)
    return rows if part.columns is None else rows.select_columns(part.columns)


def _in_proportion(parts: Sequence[datasets.Dataset], fractions: Sequence[float]) -> list[datasets.Dataset]:
    """The first rows of each part, as many as keep the proportions without repeating a row."""
    pairs = list(zip(parts, fractions, strict=True))
    scale = min(len(part) / fraction for part, fraction in pairs if fraction)
    return [part.select(range(round(scale * fraction))) for part, fraction in pairs]


def init_zero_verbose() -> None:
    """Keep the console to errors: other libraries' log messages and Python's warnings are hidden."""
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.captureWarnings(True)
    logging.getLogger("grouptune").setLevel(logging.WARNING)  # it says what becomes of the script's options
