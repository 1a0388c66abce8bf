"""Counts the bytes of a run's training state from the model's config. docs/guide/workers.md gives the same sums."""

import copy
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from grouptune.core.errors import InputError
from grouptune.engine.plan import EnginePlan
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.torch_optimizers import build_optimizers
from grouptune.models.loading.sources import Source, without_place
from grouptune.models.lora.adapters import add_adapter, saved_quantization
from grouptune.models.vision.families import takes_images, tower_parameters, tower_pattern
from grouptune.models.vision.parts import Part, parameters_of

FP32 = 4
MOMENT_BLOCK = 256  # values of an 8-bit moment that share one fp32 scale
TRIAL_SHAPE = 64, 256


@dataclass(frozen=True)
class ModelPlan:
    """Describes a model as it will be loaded, so that its weights can be counted beforehand."""

    name: str
    adapter: PeftConfig | None = None
    bits: int | None = None  # to which bitsandbytes will round it
    freezes_tower: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # for `AutoConfig.from_pretrained`
    frozen_parts: Collection[Part] = ()  # frozen after loading, with any adapter in them


@dataclass(frozen=True)
class WeightCounts:
    """Holds how many of a model's weights are trainable, frozen and quantised."""

    trainable: int
    frozen: int  # those that are held in the compute dtype
    quantised_bytes: int = 0
    has_adapter: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel) -> "WeightCounts":
        """Count the weights of a loaded model. Quantised ones count as frozen."""
        trainable = model.num_parameters(only_trainable=True)
        return cls(trainable, model.num_parameters() - trainable, has_adapter=hasattr(model, "peft_config"))


@dataclass(frozen=True)
class StatePlan:
    """Holds the settings that decide how many bytes each weight takes in training."""

    dtype: torch.dtype  # to compute in
    optimizer: OptimizerSettings
    has_reference: bool
    samples: bool
    shards: int = 1
    needs_reference: bool = False  # the method cannot do without it

    @classmethod
    def of(cls, plan: EnginePlan, dtype: torch.dtype, shards: int) -> "StatePlan":
        return cls(dtype, plan.optimizer, plan.keeps_reference, plan.samples, shards, plan.needs_reference)


def state_bytes(weights: WeightCounts, plan: StatePlan) -> int:
    """Return the least that a worker holds at once in weights, gradients, optimizer state and the KL reference.

    Activations, the KV cache and the allocator's waste come on top.
    """
    width, training = plan.dtype.itemsize, training_bytes(weights, plan)
    slices = (weights.trainable * FP32 + weights.frozen * width) // plan.shards
    if plan.shards == 1:
        rounded_copies = 0 if width == FP32 else weights.trainable * width
        return slices + rounded_copies + weights.quantised_bytes + training
    gathered = (weights.trainable + weights.frozen) * width  # for the checks at start-up, and for sampling
    while_sampling = training - weights.trainable * FP32 // plan.shards  # there are no gradients then
    return slices + max(training, gathered + while_sampling * plan.samples)


def training_bytes(weights: WeightCounts, plan: StatePlan) -> int:
    """Return the bytes that a worker adds to a loaded model: gradients, optimizer state and the KL reference."""
    # A whole model's reference is in bf16 if that loses nothing, which only its values can tell.
    reference = FP32 if plan.shards > 1 else plan.dtype.itemsize if weights.has_adapter else 2
    each = FP32 + optimizer_bytes(plan.optimizer) + reference * plan.has_reference
    return int(weights.trainable * each / plan.shards)


def optimizer_bytes(settings: OptimizerSettings) -> float:
    """Return how many bytes of state an optimizer keeps for each weight, by letting it take a step on a matrix."""
    if settings.name == "adamw_8bit":  # which is advised even where bitsandbytes is not installed
        return 2 * (1 + FP32 / MOMENT_BLOCK)
    matrix = torch.zeros(TRIAL_SHAPE, dtype=torch.float32, device="cpu")
    matrix.grad = torch.ones_like(matrix)
    on_cpu = {key: value for key, value in settings.kwargs.items() if key != "capturable"}
    [optimizer] = build_optimizers(settings.model_copy(update={"kwargs": on_cpu}), {"matrix": matrix}, {}, ())
    optimizer.step()
    state = [value for value in optimizer.state[matrix].values() if torch.is_tensor(value) and value.ndim]
    return sum(value.nbytes for value in state) / matrix.numel()


def quantised_bits(settings: Mapping[str, Any]) -> int:
    """Return the bits of a weight under a `quantization_config`, or 2, the fewest in use, if that does not say."""
    return settings.get("bits") or (8 if settings.get("load_in_8bit") else 4 if settings.get("load_in_4bit") else 2)


def count_weights(plan: ModelPlan) -> WeightCounts | None:
    """Count a model's weights from its config, without fetching them. Return None if it cannot be built that way."""
    with suppress(Exception):  # loading says what is wrong, if anything is
        return _count_weights(plan)
    return None


def require_fitting_adapter(plan: ModelPlan) -> None:
    """Raise the InputError that loading would for a new adapter, such as one whose targets the model lacks."""
    if plan.adapter is None or Source.of(plan.name, plan.options).base():
        return
    try:
        _count_weights(plan)
    except Exception as error:
        if isinstance(error, InputError):  # loading reports any other
            raise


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
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # loading gives the same ones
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
    """Return the matrices that are rounded: the linear layers' for bitsandbytes, and all for a stored format."""
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    layers = [layer for layer in network.modules() if is_stored or isinstance(layer, nn.Linear | Conv1D)]
    return {weight for layer in layers if layer not in tables for weight in layer.parameters(False) if weight.ndim > 1}


def _size(weights: set[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)
