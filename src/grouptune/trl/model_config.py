"""`ModelConfig`, a script's options for its model, and the configs of peft and bitsandbytes that they stand for."""

import re
from dataclasses import dataclass, field

import torch
from accelerate import PartialState
from peft import LoraConfig
from transformers import BitsAndBytesConfig

from grouptune.core.errors import InputError


@dataclass
class ModelConfig:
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
    """The LoRA adapter that the options ask for, or None without `use_peft`."""
    if not model_args.use_peft:
        return None
    prefixed = ("r", "task_type", "target_modules", "target_parameters", "modules_to_save")
    plain = ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
    return LoraConfig(
        **{name: getattr(model_args, f"lora_{name}") for name in prefixed},
        **{name: getattr(model_args, name) for name in plain},
    )


def get_quantization_config(model_args: ModelConfig) -> BitsAndBytesConfig | None:
    """The rounding of the base model that the options ask for, if any."""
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
    """The `device_map` that puts a quantised model on this worker's GPU, or None without one."""
    return {"": PartialState().local_process_index} if torch.cuda.is_available() else None
