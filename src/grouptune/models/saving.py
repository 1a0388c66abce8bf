"""Writes a model or its adapter to a folder, and reads saved weights back into a model that is in use."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from grouptune.core.errors import InputError
from grouptune.models.loading.pretrained import FIXED_OPTIONS, refuse_pickles
from grouptune.models.loading.sources import Source, cached_source
from grouptune.models.lora.adapters import QUANTIZATION_FILE, Model, has_virtual_tokens
from grouptune.models.lora.base_models import base_fingerprint, record_base, require_same_base
from grouptune.models.vision.families import copy_processor_files, takes_images

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
ENCODER_FILE = "prompt_encoder.safetensors"  # peft saves only its output, from which training could not go on


def save_model(
    folder: Path,
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: frozenset[int],
    processor: ProcessorMixin | None,
    state: Mapping[str, Tensor] | None = None,  # weights to save in place of the model's own
) -> None:
    """Write a model, or only its adapter if it has one, to a folder with its tokenizer and stop tokens."""
    if isinstance(model, PeftModel):
        model.save_pretrained(str(folder), selected_adapters=["default"], state_dict=state, **_tables_rule(model))
        _add_resized_tables(folder / ADAPTER_FILE, model, state)
        record_base(folder, model)
        if has_virtual_tokens(model):
            save_file({k: v.cpu() for k, v in model.prompt_encoder.state_dict().items()}, folder / ENCODER_FILE)
    else:
        # Many published configs fail the validation that saving does.
        own_config, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.save_pretrained(folder, state_dict=state and dict(state))
        finally:
            model.generation_config = own_config
    save_settings(folder, model, tokenizer, stop_ids, processor)


def _tables_rule(model: PeftModel) -> dict[str, bool | str]:
    """Return the argument that stops peft from saving embedding tables which are still the base model's.

    Left to find that out itself, peft would ask the Hub at every save, with no token and for the wrong revision.
    """
    network = model.get_base_model()
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    is_adapted = any(type(layer).__module__.startswith("peft") for layer in layers)
    return {"save_embedding_layers": "auto" if is_adapted or _is_resized(model) is not False else False}


def _add_resized_tables(file: Path, model: PeftModel, state: Mapping[str, Tensor] | None) -> None:
    """Add enlarged embedding tables to an adapter's file, or loading would draw their new rows at random."""
    if tables := _resized_tables(model):
        saved, state = load_file(file), state or model.state_dict()
        if missing := {name: state[name] for name in tables if name not in saved}:
            copies = {name: values.to("cpu", copy=True) for name, values in (saved | missing).items()}
            save_file(copies, file, {"format": "pt"})


def _is_resized(model: PeftModel) -> bool | None:
    """Return whether the vocabulary differs in size from the base model's, or None if that is not known here."""
    network = model.get_base_model()
    options = {"revision": model.active_peft_config.revision, **cached_source(network).options}
    try:
        stored = type(network.config).from_pretrained(network.name_or_path, **options)
    except (OSError, ValueError):
        return None
    return len({getattr(config.get_text_config(), "vocab_size", None) for config in (stored, network.config)}) > 1


def _resized_tables(model: PeftModel) -> list[str]:
    """Return the parameter names of the frozen embedding tables if they were resized, and else an empty list."""
    if not _is_resized(model):
        return []
    network = model.get_base_model()
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    frozen = {id(values) for layer in layers for values in layer.parameters() if not values.requires_grad}
    return [name for name, values in model.named_parameters() if id(values) in frozen]


def save_settings(
    folder: Path,
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: frozenset[int],
    processor: ProcessorMixin | None,
) -> None:
    """Write a model's config, tokenizer and special token ids to a folder that already has its weights."""
    GenerationConfig(
        bos_token_id=model.generation_config.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=sorted(stop_ids) or None,
    ).save_pretrained(folder)
    if not isinstance(model, PeftModel):
        if any(parameter.dtype == torch.float32 for parameter in model.parameters()):
            model.config.dtype = torch.float32  # loading rounds every weight to this dtype
        model.config.save_pretrained(folder)
        if model.is_remote_code():
            custom_object_save(model, folder, config=model.config)
    elif isinstance(quantization := getattr(model.config, "quantization_config", None), BitsAndBytesConfig):
        quantization.to_json_file(folder / QUANTIZATION_FILE)
    (processor or tokenizer).save_pretrained(folder)
    if processor is None and takes_images(model.config):
        copy_processor_files(cached_source(model), folder)
    for file in folder.glob("*.safetensors"):  # safetensors ignores the umask, and lets only the owner read
        shutil.copymode(folder / GENERATION_CONFIG_NAME, file)


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather the whole of a tensor that may be sharded over workers. All workers must call this together."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def sharded_like(parameter: Tensor, values: Tensor) -> Tensor:
    """Split a whole tensor over the workers in the same way as `parameter`, if that is sharded."""
    if not isinstance(parameter, DTensor) or isinstance(values, DTensor):
        return values
    return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)


def distinct_tensors(model: Model) -> dict[str, Tensor]:
    """Return the model's state dict, with tied weights under their first name only."""
    return dict({id(item[1]): item for item in reversed(model.state_dict(keep_vars=True).items())}.values())


def adapter_tensors(model: PeftModel) -> dict[str, Tensor]:
    """Return a sharded model's state dict with the adapter's tensors gathered, and placeholders for the rest."""
    state = model.state_dict(keep_vars=True)
    # peft only selects here, from empty stand-ins, so that the gathering is the same on every worker.
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    wanted = {id(tensor) for tensor in get_peft_model_state_dict(model, shapes, **_tables_rule(model)).values()}
    wanted |= {id(shapes[name]) for name in _resized_tables(model)}
    return {name: full_tensor(state[name]) if id(shape) in wanted else shape for name, shape in shapes.items()}


@torch.no_grad()
def load_into(model: Model, folder: Path) -> None:
    """Copy the weights that are saved in a folder into a model, or raise InputError if they do not fit it."""
    if isinstance(model, PeftModel):
        require_same_base(folder, model.get_base_model().name_or_path, base_fingerprint(model))
    if has_virtual_tokens(model):
        encoder = load_file(folder / ENCODER_FILE) if (folder / ENCODER_FILE).is_file() else {}
        _require_same_shapes(folder, encoder, model.prompt_encoder.state_dict())
        model.prompt_encoder.load_state_dict(encoder)
        return
    if isinstance(model, PeftModel):
        saved = load_file(folder / ADAPTER_FILE) if (folder / ADAPTER_FILE).is_file() else {}
        state = model.state_dict()
        tables = {name: state[name] for name in _resized_tables(model) if name in saved}
        own = get_peft_model_state_dict(model, **_tables_rule(model)) | tables
        _require_same_shapes(folder, saved, own)
        with model.register_load_state_dict_pre_hook(_shard_state_like_model):
            set_peft_model_state_dict(model, saved)
        return
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds an adapter, and this model has none")
    refuse_pickles(Source(str(folder)), type(model.config).from_pretrained(folder))
    # Loaded through the model's class, because saving may rename and split tensors.
    saved = type(model).from_pretrained(folder, dtype=torch.float32, **FIXED_OPTIONS).state_dict()
    _require_same_shapes(folder, saved, model.state_dict())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(sharded_like(parameter, saved[name]))


def _shard_state_like_model(model: Model, state: dict[str, Tensor], *_: object) -> None:
    own = model.state_dict()
    state |= {name: sharded_like(own[name], values) for name, values in state.items() if name in own}


def _require_same_shapes(folder: Path, saved: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]) -> None:
    theirs, ours = ({(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (saved, own))
    if theirs != ours:
        raise InputError(f"{folder} is of another model or adapter: they differ in {min(theirs ^ ours)[0]}")
