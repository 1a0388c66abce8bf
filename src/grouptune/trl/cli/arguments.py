"""Defines the dataclasses of a script's options for its model and its data, and builds what they describe."""

import logging
import re
from dataclasses import dataclass, field, fields
from typing import Any

import datasets
import torch
from accelerate import PartialState
from peft import LoraConfig
from transformers import BitsAndBytesConfig

from grouptune.core.errors import InputError, suggestion


@dataclass
class ModelConfig:
    """Holds a script's options for loading its model, with LoRA or quantization."""

    model_name_or_path: str | None = None
    model_revision: str | None = None
    dtype: str | None = field(default="float32", metadata={"choices": ["auto", "bfloat16", "float16", "float32"]})
    attn_implementation: str | None = None
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | None = None
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_task_type: str = "CAUSAL_LM"
    use_rslora: bool = False
    use_dora: bool = False
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "nf4"
    use_bnb_nested_quant: bool = False
    bnb_4bit_quant_storage: str | None = None

    # From earlier versions of TRL.
    torch_dtype: str | None = None
    trust_remote_code: bool = field(default=False, init=False)  # the trainer's config has the flag. TrlParser copies it

    def __post_init__(self) -> None:
        if self.load_in_8bit and self.load_in_4bit:
            raise InputError("give load_in_8bit or load_in_4bit, not both")
        self.dtype = self.torch_dtype or self.dtype
        targets = [self.lora_target_modules] if isinstance(self.lora_target_modules, str) else self.lora_target_modules
        # peft reads a list as names, and a string as a pattern or as "all-linear".
        is_pattern = targets is not None and len(targets) == 1 and re.search(r"[^\w.]", targets[0])
        self.lora_target_modules = targets[0] if targets and is_pattern else targets  # type: ignore[assignment]


def get_peft_config(model_args: ModelConfig) -> LoraConfig | None:
    """Return the config of the LoRA adapter that the options ask for, or None without `use_peft`."""
    if not model_args.use_peft:
        return None
    prefixed = ("r", "task_type", "target_modules", "target_parameters", "modules_to_save")
    plain = ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
    return LoraConfig(
        **{name: getattr(model_args, f"lora_{name}") for name in prefixed},
        **{name: getattr(model_args, name) for name in plain},
    )


def get_quantization_config(model_args: ModelConfig) -> BitsAndBytesConfig | None:
    """Return the bitsandbytes config for `load_in_4bit` or `load_in_8bit`, or None if neither is set."""
    if not model_args.load_in_4bit:
        return BitsAndBytesConfig(load_in_8bit=True) if model_args.load_in_8bit else None
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=None if model_args.dtype == "auto" else model_args.dtype,
        bnb_4bit_quant_type=model_args.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=model_args.use_bnb_nested_quant,
        bnb_4bit_quant_storage=model_args.bnb_4bit_quant_storage,
    )


def get_kbit_device_map() -> dict[str, int] | None:
    """Return the `device_map` that puts a quantised model on this worker's GPU, or None without a GPU."""
    return {"": PartialState().local_process_index} if torch.cuda.is_available() else None


@dataclass
class ScriptArguments:
    """Holds a script's options for loading one data set."""

    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False
    ignore_bias_buffers: bool = False


@dataclass
class DatasetConfig:
    """Describes one data set of a mixture. The first five fields are arguments of `datasets.load_dataset`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None  # to keep
    fraction: float | None = None  # its share of the mixture, relative to the others'


@dataclass
class DatasetMixtureConfig:
    """Lists the data sets that `get_dataset` mixes."""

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
    """Load a mixture's data sets and join them as the split "train". `test_split_size` moves some rows to "test"."""
    parts, is_streamed = mixture_config.datasets, mixture_config.streaming
    fractions = [part.fraction for part in parts if part.fraction is not None]
    if not parts:
        raise InputError("the mixture has no datasets")
    if fractions and (len(fractions) < len(parts) or min(fractions) < 0 or not any(fractions)):
        raise InputError("give a fraction to all datasets of the mixture or to none, and a positive one to some")
    if is_streamed and (fractions or mixture_config.test_split_size is not None):
        raise InputError("fraction and test_split_size need the number of rows, which streaming does not give")
    loaded = []
    for part in parts:
        place = part.path, part.name, part.data_dir, part.data_files, part.split
        rows = datasets.load_dataset(*place, streaming=is_streamed)
        loaded.append(rows if part.columns is None else rows.select_columns(part.columns))
    if fractions:  # take as many of each part's first rows as keep the proportions without repeating a row
        scale = min(len(rows) / share for rows, share in zip(loaded, fractions, strict=True) if share)
        loaded = [rows.select(range(round(scale * share))) for rows, share in zip(loaded, fractions, strict=True)]
    rows = datasets.concatenate_datasets(loaded)
    if mixture_config.test_split_size is None:
        return datasets.DatasetDict(train=rows)
    # With a seed, or each worker and each resumed run would hold out other rows.
    return rows.train_test_split(test_size=mixture_config.test_split_size, seed=0)


def init_zero_verbose() -> None:
    """Hide Python's warnings, and other libraries' log messages below the level of errors."""
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.captureWarnings(True)
    logging.getLogger("grouptune").setLevel(logging.WARNING)  # it says what becomes of the script's options
