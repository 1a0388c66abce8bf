"""Writes a model or its adapter to a folder, and reads saved weights back into a model that is in use."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import GENERATION_CONFIG_NAME

from grouptune.core.errors import InputError
from grouptune.models.loading.pretrained import FIXED_OPTIONS, refuse_pickles
from grouptune.models.loading.sources import Source, cached_source
from grouptune.models.lora.adapters import QUANTIZATION_FILE, Int8Config, Model, has_virtual_tokens, holds_int8
from grouptune.models.lora.base_models import base_fingerprint, base_source, record_base, require_same_base
from grouptune.models.vision.families import PROCESSOR_FILES, takes_images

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
        _save_adapter(folder, model, state)
    else:
        _save_whole(folder, model, state)
    GenerationConfig(
        bos_token_id=model.generation_config.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=sorted(stop_ids) or None,
    ).save_pretrained(folder)
    (processor or tokenizer).save_pretrained(folder)
    if processor is None and takes_images(model.config):  # the processor failed to load here, so copy its files
        with suppress(InputError, shutil.SameFileError):  # a model that is only in memory has no files
            for file in filter(None, map(cached_source(model).file, PROCESSOR_FILES)):
                shutil.copyfile(file, folder / file.name)
    for file in folder.glob("*.safetensors"):  # safetensors ignores the umask, and lets only the owner read
        shutil.copymode(folder / GENERATION_CONFIG_NAME, file)


def _save_whole(folder: Path, model: PreTrainedModel, state: Mapping[str, Tensor] | None) -> None:
    # Many published generation configs fail the validation that saving does.
    own_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state and dict(state))
    finally:
        model.generation_config = own_config
    if any(parameter.dtype == torch.float32 for parameter in model.parameters()):
        model.config.dtype = torch.float32  # loading rounds every weight to this dtype
        model.config.save_pretrained(folder)


def _save_adapter(folder: Path, model: PeftModel, state: Mapping[str, Tensor] | None) -> None:
    rule, resized = _embedding_tables(model)
    model.save_pretrained(str(folder), selected_adapters=["default"], state_dict=state, save_embedding_layers=rule)
    if resized:  # peft leaves some out, and loading would draw their new rows at random
        tensors = _adapter_part(model, state or model.state_dict())
        copies = {name: values.to("cpu", copy=True).contiguous() for name, values in tensors.items()}
        save_file(copies, folder / ADAPTER_FILE, {"format": "pt"})
    record_base(folder, model)
    if has_virtual_tokens(model):
        save_file({k: v.cpu() for k, v in model.prompt_encoder.state_dict().items()}, folder / ENCODER_FILE)
    if isinstance(quantization := getattr(model.config, "quantization_config", None), BitsAndBytesConfig):
        quantization.to_json_file(folder / QUANTIZATION_FILE)
    elif holds_int8(model):
        (folder / QUANTIZATION_FILE).write_text(json.dumps(Int8Config().to_dict()))


def _embedding_tables(model: PeftModel) -> tuple[bool | str, list[str]]:
    """Return peft's `save_embedding_layers` for an adapter, and the names of the frozen tables that were resized.

    Left to decide by itself, peft would ask the Hub at every save, with no token and for the wrong revision.
    """
    base, network = base_source(model), model.get_base_model()
    try:
        stored = type(network.config).from_pretrained(base.name, **base.options)
    except (OSError, ValueError):
        return "auto", []
    layers = [layer for layer in (network.get_input_embeddings(), network.get_output_embeddings()) if layer is not None]
    if len({getattr(config.get_text_config(), "vocab_size", None) for config in (stored, network.config)}) == 1:
        is_adapted = any(type(layer).__module__.startswith("peft") for layer in layers)
        return "auto" if is_adapted else False, []
    frozen = {values for layer in layers for values in layer.parameters() if not values.requires_grad}
    return "auto", [name for name, values in model.named_parameters() if values in frozen]


def _adapter_part(model: PeftModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Select from a model's state dict the tensors that its adapter's file holds, under their names there."""
    rule, resized = _embedding_tables(model)
    return get_peft_model_state_dict(model, state, save_embedding_layers=rule) | {name: state[name] for name in resized}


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
    """Return a sharded model's state dict with the adapter's tensors gathered, and empty meta tensors for the rest."""
    state = model.state_dict(keep_vars=True)
    # peft picks the names from empty tensors, so that every worker then gathers the same ones.
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    wanted = {id(tensor) for tensor in _adapter_part(model, shapes).values()}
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
        own = _adapter_part(model, model.state_dict())
        _require_same_shapes(folder, {name: own[name] for name in _embedding_tables(model)[1]} | saved, own)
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
