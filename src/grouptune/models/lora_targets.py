"""Finds the linear layers on which LoRA would fail or have no effect, so that "all-linear" can leave them out."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from grouptune.models.patching import Patch, Stage, patched

TRIAL_TOKENS = 3


@torch.no_grad()
def unadaptable_layers(model: PreTrainedModel) -> list[str]:
    """The names of the linear layers that peft refuses, that are no plain projection, or that the model bypasses."""
    head = model.get_output_embeddings()  # "all-linear" leaves it out anyway
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and m is not head}
    # The adapter's starting values come from the same generators as any dropout here.
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refused = {own for own in {_own_name(name) for name in layers} if _is_refused(model, own)}
        bypassed = _bypassed(model, list(layers.values()))
        return [
            name
            for name, layer in layers.items()
            if _own_name(name) in refused or layer in bypassed or _has_other_shapes(model, name, layer)
        ]


def _own_name(name: str) -> str:
    return name.rpartition(".")[2]


def _is_refused(model: PreTrainedModel, name: str) -> bool:
    """True if peft will not adapt a layer of this name in this family. It is asked on a stand-in with that layer."""
    stand_in: Any = nn.ModuleDict({"plain": nn.Linear(1, 1), "block": nn.Module()})
    stand_in.config = model.config
    stand_in.block.add_module(name, nn.Linear(1, 1))
    try:
        inject_adapter_in_model(LoraConfig(r=1, target_modules=["plain", name]), stand_in)
    except ValueError as error:
        return f"'{name}'" in str(error)
    return False


def _has_other_shapes(model: PreTrainedModel, name: str, layer: nn.Linear) -> bool:
    """True for a model's own kind of layer to whose output LoRA's cannot be added, such as a grouped projection."""
    parent = model.get_submodule(name.rpartition(".")[0])
    if type(layer).__module__ != type(parent).__module__:  # torch's, or a quantiser's
        return False
    try:
        output = layer(layer.weight.new_zeros(2, TRIAL_TOKENS, layer.in_features))
    except (RuntimeError, TypeError, ValueError):
        return True
    return not isinstance(output, Tensor) or output.shape != (2, TRIAL_TOKENS, layer.out_features)


class _WeightWatcher(TorchFunctionMode):
    """Notes each layer whose weight goes into a computation outside the layer's own `forward`."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self._owners = {id(layer.weight): layer for layer in layers}
        self._is_inside = False
        self.bypassed: set[nn.Linear] = set()

    def inside(self, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        self._is_inside = True
        try:
            return forward(*inputs, **options)
        finally:
            self._is_inside = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not self._is_inside and isinstance(result, Tensor):  # so not the question for a weight's dtype
            operands = map(id, (*args, *(kwargs or {}).values()))
            self.bypassed.update(self._owners[key] for key in operands if key in self._owners)
        return result


def _bypassed(model: PreTrainedModel, layers: Sequence[nn.Linear]) -> set[nn.Linear]:
    """The layers whose weights the model multiplies by itself in a pass over some text, which would skip an adapter."""
    watcher, modes = _WeightWatcher(layers), {module: module.training for module in model.modules()}
    patches = [Patch(Stage.KERNELS, layer, "forward", partial(partial, watcher.inside)) for layer in layers]
    ids = torch.arange(TRIAL_TOKENS, device=model.device)[None] + model.config.get_text_config().vocab_size // 4
    model.train()  # only then do state-space layers hand their weights to a fused kernel
    # A model without values may not run, and the start-up comparison reports one that cannot run at all.
    with suppress(Exception), patched(patches), watcher:
        model(input_ids=ids, use_cache=False)
    for module, mode in modes.items():
        module.training = mode
    return watcher.bypassed
