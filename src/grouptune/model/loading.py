"""Load a model and its tokenizer, with errors that name the cause."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from grouptune.errors import InputError, first_line


@dataclass(frozen=True)
class ModelInfo:
    """What can be known without the weights, so that the data is checked before they are fetched."""

    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    context_length: int | None
    embedded: int | None  # how many ids the model knows


def load_info(name: str, chat_template: str | None = None) -> ModelInfo:
    if Path(name).is_absolute() and not (Path(name) / "config.json").is_file():
        if (Path(name) / "adapter_config.json").is_file():
            raise InputError(f"model {name}: this is an adapter; merge it into its base model first")
        raise InputError(f"model {name}: {'no config.json there' if Path(name).exists() else 'no such folder'}")
    with _loading(f"model {name}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of missing files
        raise InputError(f"model {name}: it has no tokenizer files")
    if chat_template:
        tokenizer.chat_template = _read_chat_template(chat_template)

    try:
        generation = GenerationConfig.from_pretrained(name)
    except OSError:  # the file is optional
        generation = GenerationConfig.from_model_config(config)
    declared = generation.eos_token_id
    stop_ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    text_config = config.get_text_config()
    return ModelInfo(
        tokenizer,
        frozenset(token for token in stop_ids if token is not None),
        _context_length(text_config),
        getattr(text_config, "vocab_size", None),
    )


def _context_length(config: PreTrainedConfig) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # One token beyond this changes the frequencies of the whole batch, and so the other episodes' log-probs.
        return rope["original_max_position_embeddings"]
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if length and length > 0 else None


def load_model(name: str, device: torch.device) -> PreTrainedModel:
    """In fp32: `MasterWeights` lowers the precision."""
    with _loading(f"model {name}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        # SDPA cannot cap attention scores. This matters on the stock path only.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation="eager" if capped else None,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise InputError(
            f"model {name}: its files lack {len(missing)} weights of a language model, such as {missing[0]}"
        )
    for parameter in model.parameters():
        # Weights mapped from a file lie at any alignment, which changes the rounding of matrix products.
        parameter.data = parameter.data.to(device, copy=True)
    return model.to(device)


def _read_chat_template(source: str) -> str | dict[str, str]:
    if "{%" in source or "{{" in source:
        raise InputError("model.chat_template takes the path of a .jinja file or a model's name, not a template's text")
    with _loading(f"model.chat_template {source}"):
        if source.endswith(".jinja") or os.path.isfile(source):
            return Path(source).read_text(encoding="utf-8-sig")
        template: str | dict[str, str] | None = AutoTokenizer.from_pretrained(
            source, trust_remote_code=False
        ).chat_template
    if not template:
        raise InputError(f"model.chat_template {source}: this model has no chat template")
    return template


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{what}: cannot be loaded: {first_line(error)}") from error
