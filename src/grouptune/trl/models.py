"""A script's model and tokenizer, made ready for the loop."""

import logging
import os
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from grouptune.backends.choice import choose_device
from grouptune.core.errors import InputError
from grouptune.models.loading.pretrained import load_model, read_chat_template, tokenizer_source
from grouptune.models.loading.sources import Source, as_input_errors, without_place
from grouptune.models.lora.adapters import Model, add_adapter, is_quantised, unwrap_model
from grouptune.models.settings import ModelSettings
from grouptune.models.vision.families import load_processor
from grouptune.trl.configs import Config, SFTConfig
from grouptune.trl.preference_configs import RewardConfig

log = logging.getLogger(__name__)

IGNORED_INIT_KWARGS = ("attn_implementation", "device_map", "use_cache", "use_kernels")


def device_for(args: Config) -> torch.device:
    return torch.device("cpu") if args.use_cpu else choose_device()


def loading_options(args: Config) -> dict[str, Any]:
    """The keyword arguments for `from_pretrained` that the config asks for."""
    given = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
    options = {"dtype" if key == "torch_dtype" else key: value for key, value in given.items() if value is not None}
    return {"trust_remote_code": args.trust_remote_code} | {
        k: v for k, v in options.items() if k not in IGNORED_INIT_KWARGS
    }


def prepare_model(
    model: str | os.PathLike[str] | Model, args: Config, adapter: PeftConfig | None, quantization: Any, shards: bool
) -> tuple[Model, str]:
    """Load the model, or set up one that is already loaded. Returns it and the name of the compute dtype.

    One that `shards` stays on the CPU.
    """
    device = None if shards else device_for(args)
    dtype = "float16" if args.fp16 else "bfloat16" if args.bf16 else "auto" if args.bf16 is None else None
    if isinstance(model, str | os.PathLike):
        options = loading_options(args) | ({"quantization_config": quantization} if quantization else {})
        settings = ModelSettings.model_construct(dtype=dtype or "float32")
        given = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
        if idle := [key for key in IGNORED_INIT_KWARGS if given.get(key)]:
            log.warning(f"grouptune has no use for {', '.join(idle)} in model_init_kwargs.")
        model = load_model(os.fspath(model), settings, device, adapter, **options)
        dtype = dtype or (None if "dtype" in options else "float32")
    else:
        model = _prepare_loaded_model(model, args, adapter, quantization, device)

    network = unwrap_model(model)
    dtype = dtype or str(network.dtype).removeprefix("torch.")
    if not isinstance(model, PeftModel) and not is_quantised(network):
        network.float()  # it is handed back with the master weights: bf16 would round most of the training away
    if any(getattr(module, "gradient_checkpointing", False) for module in network.modules()):
        network.gradient_checkpointing_disable()  # its own would run the backward pass without the tree
        args.gradient_checkpointing = True
    return model, dtype


def _prepare_loaded_model(
    model: Model, args: Config, adapter: PeftConfig | None, quantization: Any, device: torch.device | None
) -> Model:
    if quantization is not None:
        raise InputError("quantization_config needs a model's name: this model is loaded already")
    if args.model_init_kwargs:
        log.warning("The model is loaded already, so model_init_kwargs does not apply to it.")
    if isinstance(model, PeftModel) and adapter is not None:
        raise InputError("the model has an adapter already. Leave out peft_config to train that one, or merge it first")
    if isinstance(model, PreTrainedModel) and model._hf_peft_config_loaded:
        raise InputError("the adapter was loaded by transformers. Pass its folder's name, or a peft.PeftModel")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("the model is spread over several devices; load it without device_map")
    if not is_quantised(model):
        model.to(device or "cpu")
    return model if adapter is None else add_adapter(model, adapter)


def load_processing_class(
    model: str | os.PathLike[str] | Model, args: Config, with_images: bool
) -> PreTrainedTokenizerBase | ProcessorMixin:
    options = loading_options(args)
    if isinstance(model, str | os.PathLike):
        source = Source.of(os.fspath(model), options)
    else:
        revision = model.active_peft_config.revision if isinstance(model, PeftModel) else None
        source = Source.of(model.config.name_or_path, without_place(options) | {"revision": revision})
    if not source.name:
        raise InputError("the model does not say where its tokenizer is; pass processing_class")
    source, trust = tokenizer_source(source), {"trust_remote_code": options["trust_remote_code"]}
    if with_images and isinstance(
        processor := load_processor(source.name, {}, **trust, **source.options), ProcessorMixin
    ):
        return processor
    if with_images:
        log.warning(f"Only text can be trained: {processor}.")
    with as_input_errors(f"the tokenizer of {source.name}"):
        return AutoTokenizer.from_pretrained(source.name, **trust, **source.options)


def set_up_tokens(model: Model, tokenizer: PreTrainedTokenizerBase, args: SFTConfig | RewardConfig) -> None:
    source = args.chat_template_path
    if source and os.path.isfile(source):
        tokenizer.chat_template = read_chat_template(source)
    elif source:
        _clone_template(model, tokenizer, Source.of(source, without_place(loading_options(args))))
    for option in ("eos_token", "pad_token"):
        if (token := getattr(args, option)) is not None:
            if token not in tokenizer.get_vocab():
                raise InputError(f"{option}={token!r} is not in the tokenizer's vocabulary")
            setattr(tokenizer, option, token)


def stop_generation_at(model: Model, stop_ids: frozenset[int]) -> None:
    """Make the model's own `generate` stop at the tokens that end a turn in training, as the saved model's does."""
    declared = model.generation_config.eos_token_id
    own = [declared] if isinstance(declared, int) else list(declared or ())
    if new := sorted(stop_ids - set(own)):
        model.generation_config.eos_token_id = own + new


def clone_chat_template(
    model: Model, tokenizer: PreTrainedTokenizerBase, source_tokenizer_path: str, resize_to_multiple_of: int | None = 64
) -> tuple[Model, PreTrainedTokenizerBase, list[int]]:
    """Give both the chat template of another model. Returns them, and the ids of the tokens that it added."""
    added = _clone_template(model, tokenizer, Source(source_tokenizer_path), resize_to_multiple_of)
    model.config.get_text_config().eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, tokenizer, added


def _clone_template(
    model: Model, tokenizer: PreTrainedTokenizerBase, source: Source, multiple: int | None = 64
) -> list[int]:
    """Copy a model's chat template, with its added tokens and its end token. Returns the ids of the new tokens."""
    tokenizer.chat_template = read_chat_template(source.name, **source.options)
    donor, known = AutoTokenizer.from_pretrained(source.name, **source.options), tokenizer.get_vocab()
    if new := [token for token in donor.added_tokens_decoder.values() if token.content not in known]:
        if isinstance(model, PeftModel):
            raise InputError(
                f"chat_template_path={source.name!r} adds tokens, whose embeddings an adapter would not train"
            )
        tokenizer.add_tokens(new)
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=multiple)
    tokenizer.eos_token = donor.eos_token
    return tokenizer.convert_tokens_to_ids([token.content for token in new])
