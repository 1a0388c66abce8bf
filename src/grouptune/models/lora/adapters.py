"""LoRA through peft, and quantised base models through bitsandbytes."""

import importlib.util
import json
import logging
import re
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from peft import LoraConfig, PeftConfig, PeftModel, PeftType, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from grouptune.core.errors import InputError, first_line
from grouptune.models.loading.sources import Source
from grouptune.models.lora.targets import unadaptable_layers
from grouptune.models.settings import AdapterSettings
from grouptune.models.vision.families import tower_modules

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
# An adapter fits the rounded weights that it was trained on, so its folder says how they were rounded.
QUANTIZATION_FILE = "base_quantization.json"
PROMPT_KINDS = (PeftType.PROMPT_TUNING, PeftType.PREFIX_TUNING, PeftType.P_TUNING)

Model: TypeAlias = PreTrainedModel | PeftModel

# peft imports bitsandbytes for any LoRA layer, and on some CPUs that import warns of a missing 4-bit kernel. Even a
# quantised run never calls that kernel, as it has no backward pass: see `unwrap_model`.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


def require_bitsandbytes(purpose: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(f"{purpose} needs bitsandbytes: install grouptune with the extra 'quantization'")


def qlora_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    """QLoRA's settings (Dettmers et al., 2023, arXiv:2305.14314)."""
    require_bitsandbytes("model.quantization")
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def saved_quantization(source: Source, dtype: torch.dtype) -> BitsAndBytesConfig | None:
    if not source.file(ADAPTER_CONFIG) or not (file := source.file(QUANTIZATION_FILE)):
        return None
    require_bitsandbytes(f"the adapter {source.name}")
    return BitsAndBytesConfig.from_dict(json.loads(file.read_text()) | {"bnb_4bit_compute_dtype": dtype})


def lora_config(settings: AdapterSettings) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=settings.target_modules,
        modules_to_save=settings.modules_to_save or None,
    )


def add_adapter(model: PreTrainedModel, config: PeftConfig) -> PeftModel:
    try:
        adapted: Any = get_peft_model(model, _without_unadaptable(model, _without_unfit_tower_layers(model, config)))
    except ValueError as error:
        raise InputError(f"the adapter does not fit the model: {first_line(error)}") from error
    return adapted


def _without_unfit_tower_layers(model: PreTrainedModel, config: PeftConfig) -> PeftConfig:
    """`config` without the targets in a vision or audio tower that wrap a layer, which LoRA cannot adapt.

    A tower may give such wrappers the names that the language model gives its plain layers, such as q_proj.
    """
    if not isinstance(config, LoraConfig) or not config.target_modules:
        return config
    unfit = [
        name
        for prefix, tower in tower_modules(model).items()
        for name, module in tower.named_modules(prefix=prefix)
        if list(module.children()) and not isinstance(module, nn.MultiheadAttention)
        if check_target_module_exists(config, name)
    ]
    if not unfit:
        return config
    log.warning(
        f"LoRA cannot adapt {len(unfit)} layers outside the language model, such as {unfit[0]}. They stay frozen."
    )
    return _excluding(config, unfit)


def _without_unadaptable(model: PreTrainedModel, config: PeftConfig) -> PeftConfig:
    """`config` with "all-linear" meaning the linear layers on which LoRA works. Named targets stay as they are."""
    if not isinstance(config, LoraConfig) or str(config.target_modules).lower() != "all-linear":
        return config
    unadaptable = unadaptable_layers(unwrap_model(model))
    return _excluding(config, unadaptable) if unadaptable else config


def _excluding(config: LoraConfig, names: list[str]) -> LoraConfig:
    if isinstance(own := config.exclude_modules, str):
        return replace(config, exclude_modules="|".join([own, *map(re.escape, names)]))
    return replace(config, exclude_modules=[*(own or ()), *names])


def unwrap_model(model: Model) -> PreTrainedModel:
    """The transformers model inside any peft wrapper, with its adapter layers, made safe to sample from and train.

    Virtual tokens are added by the wrapper itself, so that stays on. It passes the model's attributes through.
    """
    network = model.get_base_model() if isinstance(model, PeftModel) and not has_virtual_tokens(model) else model
    if isinstance(model, PeftModel):
        config = model.active_peft_config
        # These others act in peft's own `forward`, which the tree does not go through.
        is_lora = isinstance(config, LoraConfig) and not config.alora_invocation_tokens
        if not is_lora and not (config.peft_type in PROMPT_KINDS and config.task_type == "CAUSAL_LM"):
            raise InputError(
                f"only LoRA, and prompt, prefix and P-tuning with task_type='CAUSAL_LM', are supported, "
                f"and not this {type(config).__name__}"
            )
        if model.active_adapters != ["default"]:
            raise InputError(f"the active adapter must be 'default' alone, and is {model.active_adapters}")
    for module in network.modules():
        # With AVX512-BF16, bitsandbytes would repack its weights during sampling, for a kernel with no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return network


def has_virtual_tokens(model: Model) -> bool:
    """True under prompt tuning, prefix tuning and P-tuning."""
    return isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning


def leading_virtual_tokens(model: Model) -> int:
    """How many of the model's outputs come before the first real token's. A prefix is in the cache, and has none."""
    if not has_virtual_tokens(model) or model.active_peft_config.peft_type == PeftType.PREFIX_TUNING:
        return 0
    return model.active_peft_config.num_virtual_tokens


def is_quantised(network: PreTrainedModel) -> bool:
    return getattr(network, "hf_quantizer", None) is not None


def merged(model: PeftModel) -> PreTrainedModel:
    if has_virtual_tokens(model):
        raise InputError("virtual tokens cannot be merged into weights. Load the adapter with peft.PeftModel")
    network = model.get_base_model()
    head, embedding = network.get_output_embeddings(), network.get_input_embeddings()
    if head is None:  # a classifier
        return model.merge_and_unload()
    adapted = type(head) is not nn.Linear or type(embedding).__module__.startswith("peft")
    if adapted and network.config.tie_word_embeddings:
        # What is merged into one of two tied tables would otherwise change the other too.
        own = getattr(head, "original_module", None) or getattr(head, "base_layer", head)
        own.weight = nn.Parameter(own.weight.detach().clone())
        network.config.tie_word_embeddings = False
    plain = model.merge_and_unload()
    head = plain.get_output_embeddings()
    if adapted and head.weight is plain.get_input_embeddings().weight:  # peft tied its copies; saving would drop one
        head.weight = nn.Parameter(head.weight.detach().clone())
    return plain
