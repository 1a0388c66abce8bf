"""Adds and merges peft adapters, and says how their base models are quantised."""

import copy
import importlib.util
import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from peft import LoraConfig, PeftConfig, PeftModel, PeftType, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from grouptune.backends.reference.int8 import Int8Weight
from grouptune.core.errors import InputError, first_line
from grouptune.models.loading.sources import Source
from grouptune.models.lora.targets import LenientLoraConfig, fitted_config
from grouptune.models.patches.install import Stage, patched, replacing
from grouptune.models.settings import AdapterSettings
from grouptune.models.vision.families import tower_pattern

ADAPTER_CONFIG = "adapter_config.json"
# An adapter fits the rounded weights that it was trained on, so its folder says how they were rounded.
QUANTIZATION_FILE = "base_quantization.json"
PROMPT_KINDS = (PeftType.PROMPT_TUNING, PeftType.PREFIX_TUNING, PeftType.P_TUNING)

Model: TypeAlias = PreTrainedModel | PeftModel

# Hide bitsandbytes' warning that this kernel is missing. No run uses it, because it has no backward pass.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


@dataclass(frozen=True)
class Int8Config:
    """Asks for frozen weights in 8 bits, where a BitsAndBytesConfig would ask for that library's."""

    whole_layers: Collection[str] = ()  # the adapter's `modules_to_save`

    @classmethod
    def under(cls, adapter: PeftConfig | None) -> "Int8Config":
        return cls(getattr(adapter, "modules_to_save", None) or ())

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": "int8", "bits": 8}


Quantization: TypeAlias = BitsAndBytesConfig | Int8Config


def import_bitsandbytes() -> bool:
    """Import bitsandbytes without the kernel that it would download from the Hub, and return whether it is installed.

    It fetches that kernel on import, on CPUs with AVX512-BF16. peft imports it for any LoRA layer, so call this first.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return False
    with patched([replacing(Stage.KERNELS, importlib.import_module("kernels"), "get_kernel", None)]):
        importlib.import_module("bitsandbytes")
    return True


def require_bitsandbytes(purpose: str) -> None:
    if not import_bitsandbytes():
        raise InputError(f"{purpose} needs bitsandbytes: install grouptune with the extra 'quantization'")


def qlora_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    """Return the 4-bit quantisation settings of QLoRA (Dettmers et al., 2023, arXiv:2305.14314)."""
    require_bitsandbytes("model.quantization")
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def saved_quantization(source: Source, dtype: torch.dtype) -> Quantization | None:
    """Return the quantisation of the base model that a saved adapter was trained on, or None if it had none."""
    if not source.file(ADAPTER_CONFIG) or not (saved := source.read_json(QUANTIZATION_FILE)):
        return None
    if saved == Int8Config().to_dict():
        return Int8Config.under(PeftConfig.from_pretrained(source.adapter_folder()))
    require_bitsandbytes(f"the adapter {source.name}")
    return BitsAndBytesConfig.from_dict(saved | {"bnb_4bit_compute_dtype": dtype})


def lora_config(settings: AdapterSettings) -> LoraConfig:
    return (LoraConfig if settings.strict else LenientLoraConfig)(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=settings.target_modules,
        modules_to_save=settings.modules_to_save or None,
    )


def add_adapter(model: PreTrainedModel, config: PeftConfig, skips_tower: bool = False) -> PeftModel:
    """Wrap a model in a new peft adapter, or raise InputError if the adapter does not fit its layers."""
    import_bitsandbytes()
    config = replace(config, exclude_modules=tower_pattern(model)) if skips_tower else config
    try:
        fitted = fitted_config(unwrap_model(model), config) if isinstance(config, LoraConfig) else config
        return get_peft_model(model, fitted)
    except ValueError as error:
        raise InputError(f"the adapter does not fit the model: {first_line(error)}") from error


def unwrap_model(model: Model) -> PreTrainedModel:
    """Return the transformers model inside any peft wrapper, made safe for the engine to sample from and train.

    Its LoRA layers stay in place, and any kernels from the Hub are taken off. A wrapper that adds virtual tokens is
    returned itself. Raises InputError for kinds of adapter that the engine does not support.
    """
    network = model.get_base_model() if isinstance(model, PeftModel) and not has_virtual_tokens(model) else model
    if isinstance(model, PeftModel):
        config = model.active_peft_config
        # Other kinds act in the wrapper's `forward`, which the engine does not call.
        is_lora = isinstance(config, LoraConfig) and not config.alora_invocation_tokens
        if not is_lora and not (config.peft_type in PROMPT_KINDS and config.task_type == "CAUSAL_LM"):
            raise InputError(
                f"only LoRA, and prompt, prefix and P-tuning with task_type='CAUSAL_LM', are supported, "
                f"and not this {type(config).__name__}"
            )
        if model.active_adapters != ["default"]:
            raise InputError(f"the active adapter must be 'default' alone, and is {model.active_adapters}")
    for module in network.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:  # transformers' default, unless we loaded it
            module.reset_kernels()
        # With AVX512-BF16, bitsandbytes would repack its weights during sampling, for a kernel with no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return network


def has_virtual_tokens(model: Model) -> bool:
    """Return whether the model's adapter is prompt tuning, prefix tuning or P-tuning."""
    return isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning


def leading_virtual_tokens(model: Model) -> int:
    """Return how many of the model's output positions belong to virtual tokens, and precede the real ones."""
    if not has_virtual_tokens(model) or model.active_peft_config.peft_type == PeftType.PREFIX_TUNING:
        return 0
    return model.active_peft_config.num_virtual_tokens


def is_quantised(network: PreTrainedModel) -> bool:
    return getattr(network, "hf_quantizer", None) is not None or holds_int8(network)


def holds_int8(model: nn.Module) -> bool:
    return any(isinstance(weight, Int8Weight) for weight in model.parameters())


def merged(model: PeftModel) -> PreTrainedModel:
    """Merge an adapter into its base model's weights, and return a plain model that computes the same."""
    if has_virtual_tokens(model):
        raise InputError("virtual tokens cannot be merged into weights. Load the adapter with peft.PeftModel")
    network = model.get_base_model()
    _add_missing_biases(network)
    head, embedding = network.get_output_embeddings(), network.get_input_embeddings()
    adapted = head is not None and (type(head) is not nn.Linear or type(embedding).__module__.startswith("peft"))
    if adapted and network.config.tie_word_embeddings:
        # What is merged into one of two tied tables would otherwise change the other too.
        own = getattr(head, "original_module", None) or getattr(head, "base_layer", head)
        own.weight = nn.Parameter(own.weight.detach().clone())
        network.config.tie_word_embeddings = False
    try:
        plain = model.merge_and_unload()
    except (ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"the adapter cannot be merged into this model: {first_line(error).rstrip('.')}. "
            "To use it unmerged, load its folder with peft.PeftModel."
        ) from error
    head = plain.get_output_embeddings()
    if adapted and head.weight is plain.get_input_embeddings().weight:  # peft tied its copies; saving would drop one
        head.weight = nn.Parameter(head.weight.detach().clone())
    return plain


def _add_missing_biases(network: PreTrainedModel) -> None:
    """Add zero biases to the layers into which `lora_bias` must be merged, if the model's config can turn them on."""
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}
    needed = {f"{name}.bias" for name, layer in layers.items() if any(layer.lora_bias.values()) and layer.bias is None}
    config = network.config.get_text_config()

    def parameter_names() -> set[str]:
        with torch.device("meta"):
            return set(type(network)(copy.deepcopy(network.config)).state_dict())

    for switch in [key for key, value in vars(config).items() if needed and "bias" in key and value is False]:
        before = parameter_names()
        setattr(config, switch, True)
        added = parameter_names() - before
        if not added & needed or not all(name.endswith(".bias") for name in added):
            setattr(config, switch, False)
            continue
        for name in added:
            layer = network.get_submodule(name.removesuffix(".bias"))
            layer = getattr(layer, "base_layer", layer)
            layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)))
