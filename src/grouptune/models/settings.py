"""Defines the keys of a recipe's [model] and [adapter] tables."""

from typing import Annotated, Literal

from pydantic import Field

from grouptune.core.fields import Count, Fraction, Location, Multiple, Section, Text


class ModelSettings(Section):
    """Says which model to load, and on what device and in what precision it runs."""

    name: Location
    """The starting model: a name on the Hugging Face Hub, a model's or adapter's folder, or an earlier run."""
    revision: Text | None = None
    """The branch, tag or commit to load from the Hub."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The device to train on. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision to compute in. `auto` takes bfloat16 where the hardware is fast at it, float16 on other
    NVIDIA GPUs, and float32 elsewhere."""
    fp32_head: bool = False
    """Computes the output head in float32, whatever `dtype` is."""
    chat_template: Location | None = None
    """Another chat template: a `.jinja` file, the name of a model to copy it from, or `with-tools`, which adds tool
    calling to the model's own."""
    quantization: Literal["int8", "4bit"] | None = None
    """Holds the frozen weights in fewer bits, and so needs an `[adapter]`. `int8` halves them, and is faster on a CPU.
    `4bit` is QLoRA, and needs bitsandbytes."""
    trust_remote_code: bool = False
    """Allows a model to run the Python code that comes with it."""


class AdapterSettings(Section):
    """Describes a LoRA adapter, which is trained while the model's own weights stay frozen."""

    rank: Multiple = 16
    """The rank of the low-rank update to each layer."""
    alpha: Count = 32
    """The update is multiplied by `alpha` / `rank`."""
    dropout: Fraction = 0.0
    """The probability of dropping each input of the adapter's layers."""
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    """The layers to adapt: `all-linear`, a list of names such as `["q_proj", "v_proj"]`, or a regular expression."""
    modules_to_save: list[Text] = []
    """Layers to train in full and save with the adapter, such as `["lm_head"]`."""
    strict: bool = True
    """Refuses a table that cannot be applied as written: one that names a layer which the model lacks, or that differs
    from the adapter which `model.name` already has. If false, those settings are ignored."""
