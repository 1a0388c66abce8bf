"""Counts the bytes of a run's training state from the model's config. docs/guide/workers.md gives the same sums."""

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

from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.torch_optimizers import build_optimizers
from grouptune.models.loading.sources import Source, without_place
from grouptune.models.lora.adapters import add_adapter, saved_quantization
from grouptune.models.vision.families import takes_images, tower_parameters
from grouptune.models.vision.parts import Part, freeze_parts

FP32 = 4
MOMENT_BLOCK = 256  # values of an 8-bit moment that share one fp32 scale
TRIAL_SHAPE = 64, 256


@dataclass(frozen=True, kw_only=True)
class StatePlan:
    """Holds all that decides the size of a run's training state: how its model is loaded, and how it is trained."""

    name: str
    adapter: PeftConfig | None = None
    bits: int | None = None  # to which loading will round the model
    options: Mapping[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    frozen_parts: Collection[Part] = ()  # with any adapter in them
    dtype: torch.dtype = torch.float32  # to compute in
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    has_reference: bool = False
    needs_reference: bool = False  # the method cannot do without it
    samples: bool = False
    shards: int = 1

    @property
    def freezes_tower(self) -> bool:
        return Part.ENCODER in self.frozen_parts and Part.CONNECTOR in self.frozen_parts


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


def count_weights(plan: StatePlan) -> WeightCounts:
    """Count a model's weights from its config, without fetching them. This raises for some unusual models."""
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
            empty: Any = copy.deepcopy(adapter)  # peft fills it in
            empty.init_lora_weights = False  # some initialisations read the model's values
            add_adapter(network, empty, plan.freezes_tower)
    if stored:
        bits = quantised_bits(stored)
    freeze_parts(network, plan.frozen_parts)
    counted = set(network.parameters()) - set(tower_parameters(network) if base else ())  # an adapter may not load it
    frozen = {weight for weight in counted if not weight.requires_grad}
    return WeightCounts(
        _size(counted - frozen - quantised),
        _size(frozen - quantised),
        _size(counted & quantised) * (bits or 0) // 8,
        has_adapter=adapter is not None,
    )


def _quantised_weights(network: PreTrainedModel, is_stored: bool) -> set[nn.Parameter]:
    """Return the matrices that will be quantised: the linear layers' at loading, or all in a quantised model."""
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    layers = [layer for layer in network.modules() if is_stored or isinstance(layer, nn.Linear | Conv1D)]
    return {weight for layer in layers if layer not in tables for weight in layer.parameters(False) if weight.ndim > 1}


def _size(weights: set[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)
