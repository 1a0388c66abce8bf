"""Finds the linear layers on which LoRA would fail or have no effect, so that "all-linear" can leave them out."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

TRIAL_TOKENS = 3


@torch.no_grad()
def unadaptable_layers(model: PreTrainedModel) -> list[str]:
    """The names of the linear layers that peft refuses or cannot reload, are no plain projection, or are bypassed."""
    head = model.get_output_embeddings()  # "all-linear" leaves it out anyway
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and m is not head}
    # The trials must not change the adapter's random starting values.
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refused = {own for own in {_own_name(name) for name in layers} if _is_refused(model, own)}
        bypassed, lost = _bypassed(model, list(layers.values())), _lost_in_loading(model, layers)
        return [
            name
            for name, layer in layers.items()
            if _own_name(name) in refused or name in lost or layer in bypassed or _has_other_shapes(model, name, layer)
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


def _lost_in_loading(model: PreTrainedModel, names: Iterable[str]) -> set[str]:
    """The layers whose saved adapters peft would not find again, because it takes them for an older checkpoint's."""
    try:
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
    except ImportError:  # this version renames nothing
        return set()
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in names}
    saved = {key: torch.zeros(1, 1) for key in keys.values()}
    loaded = convert_peft_adapter_state_dict_for_transformers(model, LoraConfig(r=1), saved)
    return {name for name, key in keys.items() if key not in loaded}


class _OperandWatcher(TorchFunctionMode):
    """Notes the `id` of everything that goes into a computation."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # so not the question for a weight's dtype
            self.operands.update(map(id, (*args, *(kwargs or {}).values())))
        return result


def _bypassed(model: PreTrainedModel, layers: Sequence[nn.Linear]) -> set[nn.Linear]:
    """The layers that a pass over some text never calls, though it computes with their weights."""
    watcher, called = _OperandWatcher(), set[nn.Linear]()
    modes = {module: module.training for module in model.modules()}
    ids = torch.arange(TRIAL_TOKENS, device=model.device)[None] + model.config.get_text_config().vocab_size // 4
    # In training mode the answer would depend on the installed kernels, and a run could not move between machines.
    model.eval()
    # A model without values may not run, and the start-up comparison reports one that cannot run at all.
    with ExitStack() as hooks, suppress(Exception), watcher:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: called.add(own)))
        model(input_ids=ids, use_cache=False)
    for module, mode in modes.items():
        module.training = mode
    return {layer for layer in layers if layer not in called and id(layer.weight) in watcher.operands}
