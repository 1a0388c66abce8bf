"""Turns a sharded model back into a plain one, since FSDP has no inverse of `fully_shard`."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.tensor import DTensor

from grouptune.core.errors import Outage
from grouptune.core.interrupts import Interrupted
from grouptune.models.saving import full_tensor


def is_sharded(model: nn.Module) -> bool:
    """Return whether FSDP has split any of the model's parameters between the workers."""
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


@contextmanager
def unsharded_afterwards(model: nn.Module) -> Iterator[None]:
    """Make a model whole again on each worker's CPU after a block that shards it, with its trained values in fp32.

    That takes all workers, so after an error that may be one worker's alone the model stays in shards.
    """
    modules = {module: (type(module), _attributes(module)) for module in model.modules()}
    frozen = {name: weight.data for name, weight in model.named_parameters() if not weight.requires_grad}
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    try:
        yield
    except (Outage, Interrupted):  # these reach all workers at once
        _unshard(model, modules, frozen)
        raise
    _unshard(model, modules, frozen)


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Copy a module's attributes, hooks included, but not its parameters, which sharding must be able to free."""
    kept = {name: value for name, value in vars(module).items() if name != "_parameters"}
    return {name: copy.copy(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _unshard(
    model: nn.Module, modules: Mapping[nn.Module, tuple[type[nn.Module], dict[str, Any]]], frozen: Mapping[str, Tensor]
) -> None:
    whole = {
        id(weight): nn.Parameter(frozen[name] if name in frozen else full_tensor(weight).cpu(), weight.requires_grad)
        for name, weight in model.named_parameters()
        if isinstance(weight, DTensor)
    }
    for module, (kind, attributes) in modules.items():
        weights = {name: whole.get(id(weight), weight) for name, weight in module._parameters.items()}
        # Hooks and FSDP's own attributes go. Other values, such as the model's name, stay as they now are.
        now = vars(module)
        kept = {name: value if isinstance(value, dict) else now.get(name) for name, value in attributes.items()}
        module.__class__ = kind
        module.__dict__ = kept | {"_parameters": weights}
        _composable_state._module_state_mapping.pop(module, None)  # or it could not be sharded again
    model.cpu()
