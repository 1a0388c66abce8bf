"""The bytes of a run's training state, counted from the model's config. docs/guide/workers.md gives the same sums."""

import copy
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from grouptune.core.errors import InputError
from grouptune.models.loading.sources import Source, without_place
from grouptune.models.lora.adapters import add_adapter, saved_quantization
from grouptune.models.vision.families import takes_images, tower_parameters, tower_pattern
from grouptune.models.vision.parts import Part, parameters_of

FP32 = 4
MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2}  # of Adam's two moments together


@dataclass(frozen=True)
class ModelPlan:
    """A model as it will be loaded."""

    name: str
    adapter: PeftConfig | None = None
    bits: int | None = None  # to which bitsandbytes will round it
    freezes_tower: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # for `AutoConfig.from_pretrained`
    frozen_parts: Collection[Part] = ()  # frozen after loading, with any adapter in them


@dataclass(frozen=True)
class WeightCounts:
    trainable: int
    frozen: int  # those that are held in the compute dtype
    quantised_bytes: int = 0
    has_adapter: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel) -> "WeightCounts":
        """For a model that is not quantised."""
        trainable = model.num_parameters(only_trainable=True)
        return cls(trainable, model.num_parameters() - trainable, has_adapter=hasattr(model, "peft_config"))


@dataclass(frozen=True)
class StatePlan:
    """The settings that decide how many bytes each weight takes."""

    dtype: torch.dtype  # to compute in
    optimizer: str
    has_reference: bool
    samples: bool
    shards: int = 1
    needs_reference: bool = False  # the method cannot do without it


def state_bytes(weights: WeightCounts, plan: StatePlan) -> int:
    """The least that a worker holds at once in weights, masters, gradients, Adam's moments and the KL reference.

    Activations, the KV cache and the allocator's waste come on top.
    """
    width, moments = plan.dtype.itemsize, MOMENT_BYTES.get(plan.optimizer, 0)
    if plan.shards == 1:
        # A whole model's reference is in bf16 if that loses nothing, which only its values can tell.
        reference = plan.has_reference * (width if weights.has_adapter else 2)
        rounded_copy = 0 if width == FP32 else width
        each = rounded_copy + 2 * FP32 + moments + reference
        return weights.trainable * each + weights.frozen * width + weights.quantised_bytes
    slices = (weights.trainable * FP32 + weights.frozen * width) // plan.shards
    kept = weights.trainable * (moments + FP32 * plan.has_reference) // plan.shards
    gradients = weights.trainable * FP32 // plan.shards
    gathered = (weights.trainable + weights.frozen) * width  # for the checks at start-up, and for sampling
    return slices + max(kept + gradients, kept * plan.samples + gathered)


def quantised_bits(settings: Mapping[str, Any]) -> int:
    """The bits of a weight under a `quantization_config`. For a format that does not say, the fewest in use."""
    return settings.get("bits") or (8 if settings.get("load_in_8bit") else 4 if settings.get("load_in_4bit") else 2)


def count_weights(plan: ModelPlan) -> WeightCounts | None:
    """Count a model's weights on the meta device, without fetching them. None if the model cannot be built so."""
    try:
        with warnings.catch_warnings(action="ignore"):  # loading gives the same ones
            return _count_weights(plan)
    except Exception:  # loading says what is wrong, if anything is
        return None


def require_fitting_adapter(plan: ModelPlan) -> None:
    """Raise the InputError that loading would for a new adapter, such as one whose targets the model lacks."""
    if plan.adapter is None or Source.of(plan.name, plan.options).base():
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            _count_weights(plan)
    except InputError:
        raise
    except Exception:  # as in `count_weights`
        return


def _count_weights(plan: ModelPlan) -> WeightCounts:
    adapter, bits = plan.adapter, plan.bits
    if base := (source := Source.of(plan.name, plan.options)).base():
        adapter = replace(PeftConfig.from_pretrained(source.adapter_folder()), inference_mode=False)
        if rounding := saved_quantization(source, torch.float32):
            bits = bits or quantised_bits(rounding.to_dict())
    options = {"trust_remote_code": False, **without_place(plan.options), **(base or source).options}
    config = AutoConfig.from_pretrained((base or source).name, **options)
    stored = getattr(config, "quantization_config", None)
    kind = AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM
    with torch.device("meta"):
        network = kind.from_config(config, trust_remote_code=options["trust_remote_code"])
        quantised = _quantised_weights(network, is_stored=bool(stored)) if stored or bits else set()
        if adapter:
            _add_empty_adapter(network, adapter, plan.freezes_tower)
    if stored:
        bits = quantised_bits(stored)
    tower = set(tower_parameters(network))
    counted = set(network.parameters()) - (tower if base else set())  # a saved adapter may do without the tower
    frozen = {weight for weight in counted if not weight.requires_grad or (plan.freezes_tower and weight in tower)}
    frozen |= counted & set(parameters_of(network, plan.frozen_parts).values())
    return WeightCounts(
        _size(counted - frozen - quantised),
        _size(frozen - quantised),
        _size(counted & quantised) * (bits or 0) // 8,
        has_adapter=adapter is not None,
    )


def _add_empty_adapter(network: PreTrainedModel, adapter: PeftConfig, freezes_tower: bool) -> None:
    config: Any = copy.deepcopy(adapter)  # peft fills it in
    config.init_lora_weights = False  # some initialisations read the model's values
    if freezes_tower:
        config.exclude_modules = tower_pattern(network)
    add_adapter(network, config)


def _quantised_weights(network: PreTrainedModel, is_stored: bool) -> set[nn.Parameter]:
    """The linear layers' matrices, which bitsandbytes rounds. A stored format may round others too, such as experts."""
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    layers = [layer for layer in network.modules() if is_stored or isinstance(layer, nn.Linear | Conv1D)]
    return {weight for layer in layers if layer not in tables for weight in layer.parameters(False) if weight.ndim > 1}


def _size(weights: set[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)
