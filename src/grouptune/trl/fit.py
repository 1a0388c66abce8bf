"""Refuse a script whose training state cannot fit, before its model is fetched."""

from typing import Any

import torch
from peft import PeftConfig

from grouptune.backends.choice import choose_backend
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.startup.fit import require_fit
from grouptune.engine.startup.footprint import ModelPlan, StatePlan, quantised_bits
from grouptune.trl.configs import Config, GRPOConfig
from grouptune.trl.models import device_for, loading_options
from grouptune.trl.preference_configs import DPOConfig, KTOConfig
from grouptune.trl.sampling_configs import DistillationConfig
from grouptune.trl.translate import OPTIMIZERS

WORDING = {
    "reference": "beta=0",
    "moments": 'optim="adamw_8bit"',
    "adapter": 'peft_config=LoraConfig(r=16, target_modules="all-linear")',
    "dtype": "bf16=True",
    "bits": "quantization_config=BitsAndBytesConfig(load_in_4bit=True)",
    "shards": "fsdp=True under torchrun or accelerate, on {} such devices",
    "whole": "no FSDP",
}


def require_script_fit(name: str, args: Config, adapter: PeftConfig | None, quantization: Any, shards: int) -> None:
    """`require_fit` for the model `name`, as a trainer with these arguments would load it."""
    if args.optim not in OPTIMIZERS:  # only AdamW's state is counted
        return
    options = loading_options(args)
    asked, loaded_as = options.pop("quantization_config", None), options.pop("dtype", "float32")
    bits = None
    if rounding := quantization or asked:
        bits = quantised_bits(rounding if isinstance(rounding, dict) else rounding.to_dict())
    backend = choose_backend(device_for(args))
    if args.fp16 or args.bf16 is not None:
        # With bf16=False the model computes in the dtype that it is loaded in.
        is_wide = not (args.fp16 or args.bf16) and str(loaded_as).endswith("float32")
        dtype = torch.float32 if is_wide else torch.bfloat16  # only the width counts
    else:
        dtype = backend.dtype
    is_grpo = isinstance(args, GRPOConfig)
    is_preference = isinstance(args, DPOConfig | KTOConfig)
    has_penalty = isinstance(args, GRPOConfig) and args.beta > 0 and not isinstance(args, DistillationConfig)
    state = StatePlan(
        dtype,
        OptimizerSettings(name=OPTIMIZERS[args.optim]),
        is_preference or has_penalty,
        is_grpo,
        shards,
        is_preference,
    )
    require_fit(ModelPlan(name, adapter, bits, options=options), state, backend, WORDING)
