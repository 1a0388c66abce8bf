"""Loads a script's model and tokenizer, or prepares those that it has loaded, for the training loop."""

import logging
import os
from dataclasses import replace
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from grouptune.backends.choice import choose_backend, choose_device
from grouptune.core.errors import InputError
from grouptune.engine.startup.fit import require_fit
from grouptune.engine.startup.footprint import StatePlan, quantised_bits
from grouptune.models.loading.loaded import disable_stock_checkpointing, take_over
from grouptune.models.loading.pretrained import load_info, load_model, read_chat_template
from grouptune.models.loading.sources import Source, without_place
from grouptune.models.lora.adapters import Model, is_quantised, unwrap_model
from grouptune.models.settings import ModelSettings
from grouptune.models.vision.families import takes_images
from grouptune.recipe.settings import Recipe
from grouptune.training.context import running
from grouptune.trl.configs.classes import Config

log = logging.getLogger(__name__)

IGNORED_INIT_KWARGS = ("attn_implementation", "device_map", "use_cache", "use_kernels")
WORDING = {
    "reference": "beta=0",
    "moments": 'optim="adamw_8bit"',
    "adapter": 'peft_config=LoraConfig(r=16, target_modules="all-linear")',
    "dtype": "bf16=True",
    "4bit": "quantization_config=BitsAndBytesConfig(load_in_4bit=True)",
    "shards": "fsdp=True under torchrun or accelerate, on {} such devices",
    "whole": "no FSDP",
}


def is_name(model: Any) -> bool:
    """Return True if the script gave a model's name or path, and False if it gave a loaded model."""
    return isinstance(model, str | os.PathLike)


def name_of(model: Any) -> str:
    """Return the name or path of a model, whether or not it is loaded yet."""
    return os.fspath(model) if is_name(model) else model.config.name_or_path


def adapter_base(model: Model) -> str | None:
    """Return the name or path of an adapter's base model, or None if the model has no adapter."""
    return (model.active_peft_config.base_model_name_or_path or "") if isinstance(model, PeftModel) else None


def device_for(args: Config) -> torch.device:
    return torch.device("cpu") if args.use_cpu else choose_device()


def requested_dtype(args: Config) -> str | None:
    """Return the compute dtype that `bf16` and `fp16` ask for, or None for the dtype in which the model is loaded."""
    return "float16" if args.fp16 else "bfloat16" if args.bf16 else "auto" if args.bf16 is None else None


def loading_options(args: Config, option: str = "model_init_kwargs") -> dict[str, Any]:
    """Return the keyword arguments for `from_pretrained` that the config asks for."""
    given = getattr(args, option) if isinstance(getattr(args, option), dict) else {}
    used = {key: value for key, value in given.items() if value is not None and key not in IGNORED_INIT_KWARGS}
    used = {"dtype" if key == "torch_dtype" else key: value for key, value in used.items()}
    return {"trust_remote_code": args.trust_remote_code} | used


def require_script_fit(recipe: Recipe, args: Config, adapter: PeftConfig | None, quantize: Any, shards: int) -> None:
    """Raise InputError if the training state cannot fit on the device. This fetches no weights."""
    options, backend, bits = loading_options(args), choose_backend(device_for(args)), None
    asked, loaded_as = options.pop("quantization_config", None), options.pop("dtype", "float32")
    if rounding := quantize or asked:
        bits = quantised_bits(rounding if isinstance(rounding, dict) else rounding.to_dict())
    dtype = torch.float32 if str(requested_dtype(args) or loaded_as).endswith("float32") else torch.bfloat16
    dtype = backend.dtype if requested_dtype(args) == "auto" else dtype  # only its width counts
    needs_reference = recipe.method_spec.second_model == "preference.reference"
    has_reference = needs_reference or (recipe.method_spec.samples and recipe.objective.beta > 0)
    plan = StatePlan(name=recipe.model.name, adapter=adapter, bits=bits, options=options, dtype=dtype, shards=shards)
    plan = replace(
        plan, has_reference=has_reference, needs_reference=needs_reference, samples=recipe.method_spec.samples
    )
    require_fit(replace(plan, optimizer=recipe.optimizer), backend, WORDING)


def prepare_model(
    model: Any, args: Config, adapter: PeftConfig | None, quantization: Any, shards: bool
) -> tuple[Model, str]:
    """Load a model or set up a loaded one, and return it with its compute dtype. One to shard stays on the CPU."""
    device, dtype = None if shards else device_for(args), requested_dtype(args)
    if is_name(model):
        options = loading_options(args) | ({"quantization_config": quantization} if quantization else {})
        settings = ModelSettings.model_construct(dtype=dtype or "float32")
        given = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
        if idle := [key for key in IGNORED_INIT_KWARGS if given.get(key)]:
            log.warning(f"grouptune has no use for {', '.join(idle)} in model_init_kwargs.")
        model = load_model(os.fspath(model), settings, device, adapter, **options)
        dtype = dtype or (None if "dtype" in options else "float32")
    elif quantization is not None:
        raise InputError("quantization_config needs a model's name: this model is loaded already")
    else:
        if args.model_init_kwargs:
            log.warning("The model is loaded already, so model_init_kwargs does not apply to it.")
        model = take_over(model, device or torch.device("cpu"), adapter)

    network = unwrap_model(model)
    dtype = dtype or str(network.dtype).removeprefix("torch.")
    if not isinstance(model, PeftModel) and not is_quantised(network):
        network.float()  # it is handed back with the master weights: bf16 would round most of the training away
    args.gradient_checkpointing = disable_stock_checkpointing(model) or args.gradient_checkpointing
    return model, dtype


def load_processing_class(given: Any, model: Model, args: Config) -> PreTrainedTokenizerBase | ProcessorMixin:
    """Load the tokenizer that belongs to the script's model, or its processor if the model takes images."""
    options = loading_options(args)
    if is_name(given):
        source = Source.of(os.fspath(given), options)
    else:
        revision = model.active_peft_config.revision if isinstance(given, PeftModel) else None
        source = Source.of(model.config.name_or_path, without_place(options) | {"revision": revision})
    if not source.name:
        raise InputError("the model does not say where its tokenizer is; pass processing_class")
    info = load_info(source.name, trusted=options["trust_remote_code"], **source.options)
    if takes_images(model.config) and not info.processor:
        log.warning(f"Only text can be trained: {info.why_no_processor}.")
    return info.processor or info.tokenizer


@running()
def load_teacher(name: str, args: Config, dtype: str) -> Model:
    """Load a frozen teacher for distillation, in the student's compute dtype."""
    options = loading_options(args, "teacher_model_init_kwargs")
    options.setdefault("revision", args.teacher_model_revision)
    options["dtype"] = dtype
    return load_model(name, ModelSettings.model_construct(dtype=dtype), device_for(args), **options).requires_grad_(
        False
    )


def set_up_tokens(model: Model, tokenizer: PreTrainedTokenizerBase, args: Config) -> None:
    """Apply the config's `chat_template_path`, `eos_token` and `pad_token` to the tokenizer and the model."""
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
    """Give a model and its tokenizer another model's chat template. Return both, and the ids of any new tokens."""
    added = _clone_template(model, tokenizer, Source(source_tokenizer_path), resize_to_multiple_of)
    model.config.get_text_config().eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, tokenizer, added


def _clone_template(
    model: Model, tokenizer: PreTrainedTokenizerBase, source: Source, multiple: int | None = 64
) -> list[int]:
    """Copy another model's chat template, added tokens and end token, and return the ids of the new tokens."""
    tokenizer.chat_template = read_chat_template(source.name, **source.options)
    donor, known = AutoTokenizer.from_pretrained(source.name, **source.options), tokenizer.get_vocab()
    if new := [token for token in donor.added_tokens_decoder.values() if token.content not in known]:
        if isinstance(model, PeftModel):
            raise InputError(f"the template of {source.name} adds tokens, whose embeddings an adapter would not train")
        tokenizer.add_tokens(new)
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=multiple)
    tokenizer.eos_token = donor.eos_token
    return tokenizer.convert_tokens_to_ids([token.content for token in new])
