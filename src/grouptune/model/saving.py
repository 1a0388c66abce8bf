"""Write a model or its adapter to a folder, and read it back into the model in use."""

from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedTokenizerBase, ProcessorMixin

from grouptune.errors import InputError
from grouptune.model.adapters import ADAPTER_CONFIG, QUANTIZATION_FILE, Model
from grouptune.model.families import copy_processor_files, takes_images


def save_model(
    folder: Path,
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: frozenset[int],
    processor: ProcessorMixin | None,
) -> None:
    own_config = model.generation_config
    # Many published configs fail the validation that saving does, and only their stop ids were used.
    generation = GenerationConfig(
        bos_token_id=own_config.bos_token_id, pad_token_id=tokenizer.pad_token_id, eos_token_id=sorted(stop_ids) or None
    )
    if isinstance(model, PeftModel):
        model.save_pretrained(str(folder), selected_adapters=["default"])
        generation.save_pretrained(folder)
        if isinstance(quantization := getattr(model.config, "quantization_config", None), BitsAndBytesConfig):
            quantization.to_json_file(folder / QUANTIZATION_FILE)
    else:
        model.generation_config = generation
        try:
            model.save_pretrained(folder)
        finally:
            model.generation_config = own_config
        if any(parameter.dtype == torch.float32 for parameter in model.parameters()):
            model.config.dtype = torch.float32  # saving notes the first parameter's, and loading would round to it
            model.config.save_pretrained(folder)
    (processor or tokenizer).save_pretrained(folder)
    if processor is None and takes_images(model.config):
        copy_processor_files(model.config.name_or_path, folder)


@torch.no_grad()
def load_into(model: Model, folder: Path) -> None:
    if isinstance(model, PeftModel):
        saved = load_peft_weights(str(folder), device="cpu") if (folder / ADAPTER_CONFIG).is_file() else {}
        _require_fit(folder, saved, get_peft_model_state_dict(model))
        set_peft_model_state_dict(model, saved)
        return
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds an adapter, and this model has none")
    # Through the model's class, because saving may rename and split tensors.
    saved = type(model).from_pretrained(folder, dtype=torch.float32, use_safetensors=True).state_dict()
    _require_fit(folder, saved, model.state_dict())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(saved[name])


def _require_fit(folder: Path, saved: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]) -> None:
    theirs, ours = ({(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (saved, own))
    if theirs != ours:
        raise InputError(f"{folder} is of another model or adapter: they differ in {min(theirs ^ ours)[0]}")
