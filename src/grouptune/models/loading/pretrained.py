"""Loads a model, its tokenizer and its processor, with errors that name the cause."""

import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from grouptune.backends.choice import choose_device, choose_dtype
from grouptune.core.errors import InputError
from grouptune.core.fingerprints import Fingerprint, Fingerprinter
from grouptune.models.loading.classifiers import HEAD, holds_classifier, is_classifier
from grouptune.models.loading.fingerprints import hash_value, model_fingerprint, network_fingerprint
from grouptune.models.loading.placing import dequantise_int8, place, place_in_int8
from grouptune.models.loading.sources import NO_PICKLES, Source, as_input_errors, cached_source, without_place
from grouptune.models.loading.tool_template import WITH_TOOLS, with_tools
from grouptune.models.lora.adapters import (
    ADAPTER_CONFIG,
    Int8Config,
    Model,
    Quantization,
    add_adapter,
    import_bitsandbytes,
    is_quantised,
    merged,
    qlora_config,
    require_bitsandbytes,
    saved_quantization,
)
from grouptune.models.lora.base_models import require_same_base
from grouptune.models.lora.targets import require_same_settings
from grouptune.models.settings import ModelSettings
from grouptune.models.vision.families import (
    PROCESSOR_FILES,
    load_processor,
    placeholders,
    takes_images,
    tower_parameters,
)

log = logging.getLogger(__name__)

NO_VISION = "the model takes no images"
# A key of an export's generation config: end tokens that were a run's stop texts. In training they stay ordinary text.
STOP_TEXT_IDS = "stop_text_token_ids"
# These override the caller's options and the model's config. Without them, transformers would unpickle files, or would
# download kernels from the Hub and run them unchecked, both at loading and at each switch to training mode.
FIXED_OPTIONS = {"use_safetensors": True, "weights_only": True, "use_kernels": False, "experts_implementation": None}


@dataclass(frozen=True)
class ModelInfo:
    """Holds what is known of a model without its weights, so that the data can be checked before the download."""

    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    context_length: int | None
    embedded: int | None  # the number of token ids that have an embedding
    family: str
    placeholders: tuple[int, ...]  # the token ids that stand for an image, a video or audio, the image's first
    processor: ProcessorMixin | None
    why_no_processor: str


def load_info(
    name: str,
    chat_template: str | None = None,
    processor_options: Mapping[str, Any] | None = None,
    trusted: bool = False,
    **hub: Any,
) -> ModelInfo:
    """Load a model's tokenizer, processor and config, but not its weights.

    `hub` holds the options of a `Source`, such as `revision`.
    """
    if Path(name).is_absolute() and not any((Path(name) / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        raise InputError(f"model {name}: {'no config.json there' if Path(name).exists() else 'no such folder'}")
    source = Source.of(name, hub)
    base = source.base() or source
    words, pictures = source.holder(TOKENIZER_CONFIG_FILE), source.holder(*PROCESSOR_FILES)
    with as_input_errors(f"model {base.name}"):
        config = AutoConfig.from_pretrained(base.name, trust_remote_code=trusted, **base.options)
        tokenizer = AutoTokenizer.from_pretrained(words.name, trust_remote_code=trusted, **words.options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of missing files
        raise InputError(f"model {name}: it has no tokenizer files")
    processor: ProcessorMixin | str = NO_VISION
    if takes_images(config):
        processor = load_processor(
            pictures.name, processor_options or {}, trust_remote_code=trusted, **pictures.options
        )
    if not isinstance(processor, str) and words == source != pictures:  # an adapter trained on text
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template or processor.chat_template
    elif not isinstance(processor, str):
        tokenizer = processor.tokenizer
    if chat_template:
        tokenizer.chat_template = (
            with_tools(getattr(processor, "chat_template", None) or tokenizer.chat_template)
            if chat_template == WITH_TOOLS
            else read_chat_template(chat_template, **without_place(hub))
        )
        if not isinstance(processor, str):
            processor.chat_template = tokenizer.chat_template
    holder = source.holder(GENERATION_CONFIG_NAME)
    if holder.file(GENERATION_CONFIG_NAME):  # it is optional, but one that cannot be read would lose stop tokens
        with as_input_errors(f"model {holder.name}"):
            generation = GenerationConfig.from_pretrained(holder.name, **holder.options)
    else:
        generation = GenerationConfig.from_model_config(config)
    info = describe_model(config, generation, tokenizer, processor)
    return info if base is source else replace(info, embedded=max(info.embedded or 0, len(tokenizer)))


def describe_model(
    config: PreTrainedConfig,
    generation: GenerationConfig,
    tokenizer: PreTrainedTokenizerBase,
    processor: ProcessorMixin | str,
) -> ModelInfo:
    """Build a ModelInfo from loaded objects. A text given as `processor` says why the model has none."""
    if not isinstance(processor, str) and processor.chat_template:
        tokenizer.chat_template = processor.chat_template  # the tokenizer's own may know nothing of images
    declared, text_config = generation.eos_token_id, config.get_text_config()
    stop_ids = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    stop_ids -= {*getattr(generation, STOP_TEXT_IDS, ())}
    return ModelInfo(
        tokenizer,
        frozenset(token for token in stop_ids if token is not None),
        context_limit(text_config),
        getattr(text_config, "vocab_size", None),
        config.model_type,
        placeholders(config),
        None if isinstance(processor, str) else processor,
        processor if isinstance(processor, str) else "",
    )


def context_limit(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that a sequence may have according to a model's config, or None if it sets no limit."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # One token beyond this changes the frequencies of the whole batch, and so the other episodes' log-probs.
        return rope["original_max_position_embeddings"]
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    length = next(filter(None, (getattr(config, name, None) for name in names)), None)
    return length if length and length > 0 else None


def load_model(
    name: str,
    settings: ModelSettings,
    device: torch.device | None,
    adapter: PeftConfig | None = None,
    freeze_tower: bool = False,
    **options: Any,
) -> Model:
    """Load a model for training, with trainable weights in fp32 and any frozen base in the compute dtype.

    If `name` is an adapter, that adapter is trained further. With no `device`, the weights stay memory-mapped in their
    stored dtype, and the workers share those pages.
    """
    dtype, source = choose_dtype(settings.dtype, device or choose_device(settings.device)), Source.of(name, options)
    base = source.base()
    if adapter and base:
        require_same_settings(name, PeftConfig.from_pretrained(source.adapter_folder()), adapter)
    elif adapter:  # a new adapter records the revision that it is trained on
        source = Source.of(source.name, {"revision": adapter.revision, **source.options})
        adapter = replace(adapter, revision=source.options.get("revision"))
        if subfolder := source.options.get("subfolder"):
            log.warning(
                f"An adapter cannot record its base's subfolder. To load it later, put {subfolder} in a folder."
            )
    defaults = {
        "trust_remote_code": settings.trust_remote_code,
        "dtype": "auto" if device is None else dtype if base or adapter else torch.float32,
        "quantization_config": _quantization(settings.quantization, source, adapter, dtype),
    }
    network = _load_base(source, device, **defaults | without_place(options))
    if base:
        model = _with_adapter(network, source, is_trainable=True)
        model.active_peft_config.revision = base.options.get("revision")
    elif adapter:
        model = add_adapter(network, adapter, freeze_tower)
    else:
        model = network
    for parameter in tower_parameters(network) if freeze_tower else ():
        parameter.requires_grad_(False)
    return model


def _quantization(
    asked: str | None, source: Source, adapter: PeftConfig | None, dtype: torch.dtype
) -> Quantization | None:
    """Return the quantisation that is asked for, or else the one that a saved adapter was trained on."""
    if asked == "int8":
        return Int8Config.under(PeftConfig.from_pretrained(source.adapter_folder()) if source.base() else adapter)
    return qlora_config(dtype) if asked else saved_quantization(source, dtype)


def load_plain_model(name: str, trusted: bool = False) -> PreTrainedModel:
    """Load a model in fp32 on the CPU, with any adapter merged into the weights that it was trained on."""
    source = Source(name)
    network = _load_base(
        source,
        torch.device("cpu"),
        dtype=torch.float32,
        num_labels=1 if holds_classifier(name) else None,
        trust_remote_code=trusted,
        quantization_config=saved_quantization(source, torch.float32),
    )
    dequantise_int8(network)
    if is_quantised(network):
        network = network.dequantize(torch.float32)
    return merged(_with_adapter(network, source, torch_device="cpu")) if source.base() else network


def _load_base(source: Source, device: torch.device | None, **options: Any) -> PreTrainedModel:
    """Load the named model or, for an adapter, its base. The base has a vision tower only if it had one in training."""
    if not (base := source.base()):
        return load_network(source.name, device, **options | dict(source.options))
    with as_input_errors(f"adapter {source.name}"):
        text_alone = not any(
            "language_model" in key for key in load_peft_weights(source.adapter_folder(), device="cpu")
        )
    return load_network(base.name, device, text_alone, **options | dict(base.options))


def load_network(name: str, device: torch.device | None, text_alone: bool = False, **options: Any) -> PreTrainedModel:
    """Load a model without an adapter, from safetensors only, and with no kernels from the Hub.

    `options` go to `from_pretrained`, and `num_labels` among them selects a sequence classifier. With `text_alone`, a
    model that can do without its vision tower is loaded without it.
    """
    options = {"trust_remote_code": False} | {key: value for key, value in options.items() if value is not None}
    with as_input_errors(f"model {name}"):
        source = Source.of(name, options)
        config = AutoConfig.from_pretrained(
            source.name, trust_remote_code=options["trust_remote_code"], **source.options
        )
        refuse_pickles(source, config)
        # SDPA cannot cap attention scores. None replaces what the config names, which may be a kernel on the Hub.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        options["attn_implementation"] = "eager" if is_capped else options.get("attn_implementation")
        if own := getattr(config, "quantization_config", None):
            options.pop("quantization_config", None)
            if own.get("quant_method") == "bitsandbytes":
                require_bitsandbytes(f"the quantised model {name}")
        int8, dtype = None, options.get("dtype", "auto")
        if isinstance(options.get("quantization_config"), Int8Config):
            int8, options["dtype"] = options.pop("quantization_config"), "auto"  # uncast, the weights stay mapped
        if own or "quantization_config" in options:
            options["device_map"] = {"": device or choose_device()}
        is_text = not takes_images(config) or (text_alone and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)
        kind = AutoModelForCausalLM if is_text else AutoModelForImageTextToText
        if "num_labels" not in options and holds_classifier(name):
            raise InputError(f"model {name}: it is a reward model or another classifier, and cannot write text")
        loader = AutoModelForSequenceClassification if "num_labels" in options else kind
        model, report = loader.from_pretrained(name, output_loading_info=True, **options | FIXED_OPTIONS)
    missing = set(report["missing_keys"])
    if is_classifier(model):
        head = {key for key in missing if key.startswith(f"{HEAD}.")}
        model.has_random_head, missing = bool(head), missing - head
        model.generation_config = GenerationConfig()  # saving reads it
    source.note_on(model)
    if missing:  # transformers would leave them random
        raise InputError(f"model {name}: its files lack {len(missing)} weights that it needs, such as {min(missing)}")
    if int8:
        dtype = model.dtype if dtype == "auto" else dtype
        return place_in_int8(model, device or torch.device("cpu"), dtype, int8.whole_layers)
    return model if is_quantised(model) or device is None else place(model, device)


def refuse_pickles(source: Source, config: PreTrainedConfig) -> None:
    """Raise InputError if a model's files point to pickled weights, which transformers would then load."""
    named = getattr(config, "transformers_weights", None) or SAFE_WEIGHTS_INDEX_NAME
    files = source.read_json(named).get("weight_map", {}).values() if named.endswith(".json") else [named]
    if pickled := [file for file in files if not file.endswith(".safetensors")]:
        raise InputError(f"model {source.name}: its weights are in {pickled[0]}. {NO_PICKLES}")
    if source.file(ADAPTER_CONFIG):  # transformers also loads an adapter that lies beside the model
        source.adapter_folder()


def _with_adapter(network: PreTrainedModel, source: Source, **options: Any) -> PeftModel:
    """Load a saved adapter onto its base model, after checking that the base has not changed."""
    import_bitsandbytes()
    with as_input_errors(f"adapter {source.name}"):
        folder = source.adapter_folder()
        require_same_base(Path(folder), network.name_or_path, network_fingerprint(cached_source(network)))
        # An adapter that was trained with added tokens holds the whole, larger tables.
        table = network.get_input_embeddings()
        place = next(path for path, module in network.named_modules() if module is table)
        for key, values in load_peft_weights(folder, device="cpu").items():
            is_table = f".{place}." in key and key.endswith(".weight") and values.shape[1:] == table.weight.shape[1:]
            if is_table and len(values) != network.get_input_embeddings().weight.shape[0]:
                network.resize_token_embeddings(len(values), mean_resizing=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # peft would go on with untrained ones
            return PeftModel.from_pretrained(network, folder, **options)


def base_model_name(name: str, revision: str | None = None) -> str | None:
    """Return the name of an adapter's base model, or None if `name` is not an adapter."""
    return base.name if (base := Source.of(name, {"revision": revision}).base()) else None


def read_chat_template(source: str, **hub: Any) -> str | dict[str, str]:
    """Read a chat template from a Jinja file, or from the tokenizer of the named model."""
    if "{%" in source or "{{" in source:
        raise InputError("model.chat_template takes the path of a .jinja file or a model's name, not a template's text")
    with as_input_errors(f"model.chat_template {source}"):
        if source.endswith(".jinja") or os.path.isfile(source):
            return Path(source).read_text(encoding="utf-8-sig")
        template: str | dict[str, str] | None = AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **Source.of(source, hub).options
        ).chat_template
    if not template:
        raise InputError(f"model.chat_template {source}: this model has no chat template")
    return template


def _template_fingerprint(name: str) -> Fingerprint:
    try:
        return Fingerprint({"content": hash_value(read_chat_template(name, local_files_only=True))})
    except InputError:
        return Fingerprint()


FINGERPRINTER = Fingerprinter(
    lambda name, revision: model_fingerprint(Source.of(name, {"revision": revision})), _template_fingerprint
)
