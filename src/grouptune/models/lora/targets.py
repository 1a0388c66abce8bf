"""Decides which of a model's layers get LoRA, so that every layer which is asked for really learns."""

import copy
import logging
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, inject_adapter_in_model
from peft.peft_model import CLASSIFIER_MODULE_NAMES
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
    convert_peft_config_for_transformers,
)
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from grouptune.core.errors import InputError
from grouptune.models.vision.families import tower_modules

log = logging.getLogger(__name__)

TRIAL_TOKENS = 3


class LenientLoraConfig(LoraConfig):
    """A LoRA config whose settings are ignored, and not refused, where they do not fit the model."""


def fitted_config(model: PreTrainedModel, config: LoraConfig) -> LoraConfig:
    """Return a LoRA config that excludes the layers on which LoRA does not work in this model.

    Raises InputError if the config names a layer that would then not be trained.
    """
    is_checked = not isinstance(config, LenientLoraConfig)
    config = _excluding(config, _tower_wrappers(model, config))
    if is_checked or _is_all_linear(config):
        unadaptable = unadaptable_layers(model)
        if not isinstance(config.target_modules, str | None):
            unadaptable = [name for name in unadaptable if _is_named(name, config.target_modules)]
        config = _excluding(config, unadaptable)
    if is_checked:
        _require_matches(model, config)
    return config


def require_same_settings(name: str, saved: PeftConfig, asked: PeftConfig) -> None:
    """Raise InputError if the adapter that is asked for differs from the saved one, which is what will be trained."""
    if isinstance(asked, LenientLoraConfig):
        return
    keys = ["peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "bias", "lora_bias"]
    # peft saves "all-linear" as a list, and the names of fused experts as parameters.
    if (
        not _is_all_linear(asked)
        and getattr(asked, "target_modules", None)
        and not vars(saved).get("target_parameters")
    ):
        keys.append("target_modules")
    if _whole_layers(asked) - _whole_layers(saved):
        keys.append("modules_to_save")
    for key in keys:
        if (own := getattr(saved, key, None)) != (wanted := getattr(asked, key, None)):
            raise InputError(
                f"{name} is an adapter with {key} = {own}, so it cannot be trained further with {wanted}. Leave out "
                "[adapter] or peft_config to go on with it. For a new adapter, start from its `grouptune export`."
            )


def _require_matches(model: PreTrainedModel, config: LoraConfig) -> None:
    """Raise InputError if a LoRA config lists a name that matches no layer, which peft would ignore in silence."""
    modules = dict(model.named_modules())
    for name in sorted(_whole_layers(config)):
        if not any(path.endswith(name) for path in modules):
            raise InputError(f"modules_to_save names {name!r}, and the model has no such layer")
    if isinstance(config.target_modules, str | None):
        return
    config = copy.deepcopy(config)
    convert_peft_config_for_transformers(config, model, None)  # it turns the names of fused experts into parameters
    everything = replace(
        config, target_modules=".+", modules_to_save=None, layers_to_transform=None, layers_pattern=None
    )
    allowed = [path for path in modules if check_target_module_exists(everything, path)]
    unmatched = [name for name in config.target_modules if not any(_is_named(path, [name]) for path in allowed)]
    head = model.get_output_embeddings()
    linear = [path for path in allowed if isinstance(modules[path], nn.Linear | Conv1D) and modules[path] is not head]
    # A list that is written for several families loses nothing if it covers all of this model's layers.
    has_bare_experts = not config.target_parameters and any(
        values.ndim == 3 and "expert" in name for name, values in model.named_parameters()
    )
    if unmatched and (has_bare_experts or not all(_is_named(path, config.target_modules) for path in linear)):
        raise InputError(
            f"target_modules names {', '.join(sorted(unmatched))}, and this model has no such layer that LoRA can "
            f"adapt. Delete those names, choose among {', '.join(dict.fromkeys(map(_own_name, linear)))}, or give "
            '"all-linear".'
        )


def _is_all_linear(config: PeftConfig) -> bool:
    return str(getattr(config, "target_modules", None)).lower() == "all-linear"


def _whole_layers(config: PeftConfig) -> set[str]:
    """Return a config's `modules_to_save`, without the names of classifiers' heads that peft adds to it."""
    return {*(getattr(config, "modules_to_save", None) or ())} - {*CLASSIFIER_MODULE_NAMES}


def _is_named(path: str, names: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _tower_wrappers(model: PreTrainedModel, config: LoraConfig) -> list[str]:
    """Return the LoRA targets in a vision or audio tower that wrap another layer, and so cannot be adapted.

    A tower may give such wrappers the names that the language model gives its plain layers, such as q_proj.
    """
    wrappers = [
        name
        for prefix, tower in tower_modules(model).items()
        for name, module in tower.named_modules(prefix=prefix)
        if list(module.children()) and not isinstance(module, nn.MultiheadAttention)
        if config.target_modules and check_target_module_exists(config, name)
    ]
    if wrappers:
        log.warning(
            f"LoRA cannot adapt {len(wrappers)} layers outside the language model, such as {wrappers[0]}. "
            "They stay frozen."
        )
    return wrappers


def _excluding(config: LoraConfig, names: list[str]) -> LoraConfig:
    if not names:
        return config
    if isinstance(own := config.exclude_modules, str):
        return replace(config, exclude_modules="|".join([own, *map(re.escape, names)]))
    return replace(config, exclude_modules=[*(own or ()), *names])


@torch.no_grad()
def unadaptable_layers(model: PreTrainedModel) -> list[str]:
    """Return the names of the linear layers on which LoRA would fail or have no effect, found by trials."""
    head = model.get_output_embeddings()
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
    """Return whether peft refuses to adapt a layer of this name in the model's family, by trying a stand-in."""
    stand_in: Any = nn.ModuleDict({"plain": nn.Linear(1, 1), "block": nn.Module()})
    stand_in.config = model.config
    stand_in.block.add_module(name, nn.Linear(1, 1))
    try:
        inject_adapter_in_model(LoraConfig(r=1, target_modules=["plain", name]), stand_in)
    except ValueError as error:
        return f"'{name}'" in str(error)
    return False


def _has_other_shapes(model: PreTrainedModel, name: str, layer: nn.Linear) -> bool:
    """Return whether a linear layer's output has another shape than LoRA's, as a grouped projection's does."""
    parent = model.get_submodule(name.rpartition(".")[0])
    if type(layer).__module__ != type(parent).__module__:  # torch's, or a quantiser's
        return False
    try:
        output = layer(layer.weight.new_zeros(2, TRIAL_TOKENS, layer.in_features))
    except (RuntimeError, TypeError, ValueError):
        return True
    return not isinstance(output, Tensor) or output.shape != (2, TRIAL_TOKENS, layer.out_features)


def _lost_in_loading(model: PreTrainedModel, names: Iterable[str]) -> set[str]:
    """Return the layers whose saved adapter weights peft would rename on loading, and then fail to find."""
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in names}
    saved = {key: torch.zeros(1, 1) for key in keys.values()}
    loaded = convert_peft_adapter_state_dict_for_transformers(model, LoraConfig(r=1), saved)
    return {name for name, key in keys.items() if key not in loaded}


class _OperandWatcher(TorchFunctionMode):
    """Records the `id` of every argument of the torch operations that run while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # reading a weight's dtype is no use of its values
            self.operands.update(map(id, (*args, *(kwargs or {}).values())))
        return result


def _bypassed(model: PreTrainedModel, layers: Sequence[nn.Linear]) -> set[nn.Linear]:
    """Return the layers whose weights the model uses without calling the layer, which would bypass an adapter."""
    watcher, called = _OperandWatcher(), set[nn.Linear]()
    modes = {module: module.training for module in model.modules()}
    ids = torch.arange(TRIAL_TOKENS, device=model.device)[None] + model.config.get_text_config().vocab_size // 4
    # In training mode the answer would depend on the installed kernels, and a run could not move between machines.
    model.eval()
    # A model on the meta device may not run, and the start-up comparison reports one that cannot run at all.
    with ExitStack() as hooks, suppress(Exception), watcher:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: called.add(own)))
        model(input_ids=ids, use_cache=False)
    for module, mode in modes.items():
        module.training = mode
    return {layer for layer in layers if layer not in called and id(layer.weight) in watcher.operands}
