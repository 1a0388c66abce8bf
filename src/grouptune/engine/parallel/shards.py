"""Shards a stock model with FSDP2, so that each worker holds a slice of every layer."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from grouptune.models.policy import transformer_blocks
from grouptune.models.saving import full_tensor, sharded_like
from grouptune.models.vision.families import tower_parameters
from grouptune.models.weights import MasterWeights, stays_fp32

T = TypeVar("T")


class _Root(nn.Module):
    """Wraps the separate calls of a model's trunk and head in one `forward`, as FSDP requires."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class ShardedWeights(MasterWeights):
    """Master weights of which each worker holds only a slice. FSDP casts the slices as it gathers them.

    The model moves to `device` block by block, so that it is never there whole. A vision tower stays whole on each
    worker, because they have different numbers of images.
    """

    is_sharded = True

    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self._shard(model, device, dtype)
        super().__init__(model, dtype)  # this handles the parameters that are not sharded
        self._sharded = {n: p for n, p in model.named_parameters() if isinstance(p, DTensor) and p.requires_grad}
        self.sliced = self._sharded.keys()
        self.tensors |= {name: parameter.to_local().detach() for name, parameter in self._sharded.items()}

    def _shard(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        unsharded = {p for name, p in model.named_parameters() if not p.ndim or stays_fp32(model, name, dtype)}
        unsharded |= set(tower_parameters(model))
        for tensor in (*unsharded, *model.buffers()):
            tensor.data = tensor.data.to(device, copy=True)
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "ignored_params": unsharded,
        }
        blocks = [block for block in transformer_blocks(model) if {*block.parameters()} - unsharded]
        self._units: list[Any] = [*reversed(blocks), _Root(model)]  # inner ones first
        for unit in self._units:
            for parameter in unit.parameters():
                if parameter not in unsharded and not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.to(device, torch.float32 if parameter.requires_grad else dtype)
            fully_shard(unit, **options)
            unit.set_gradient_divide_factor(1.0)  # the loss is divided by all workers' tokens already
            unit.set_force_sum_reduction_for_comms(True)
        self._root = self._units[-1]
        model.get_input_embeddings().register_forward_hook(_needing_gradient)
        with torch.no_grad():
            self.run(lambda: None)  # FSDP settles its storage at the first call

    def run(self, compute: Callable[[], T]) -> T:
        result: T = self._root(compute)
        if not torch.is_grad_enabled():  # FSDP would keep the root gathered until a backward pass
            self._root.reshard()
        return result

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Give every worker the whole model in this block, so that each can make its own number of passes."""
        hooks = [(unit._forward_pre_hooks, unit._forward_hooks) for unit in self._units]
        for unit in self._units:
            unit.unshard()
            # FSDP's hooks would let go of the weights again. New hooks need a dict that can be weakly referenced.
            unit._forward_pre_hooks, unit._forward_hooks = OrderedDict(), OrderedDict()
        try:
            yield
        finally:
            for unit, own in zip(self._units, hooks, strict=True):
                unit._forward_pre_hooks, unit._forward_hooks = own
                unit.reshard()

    def collect_gradients(self) -> None:
        super().collect_gradients()
        for name, parameter in self._sharded.items():
            if isinstance(parameter.grad, DTensor):
                self.tensors[name].grad, parameter.grad = parameter.grad.to_local(), None

    def snapshot(self, compact: bool = False) -> dict[str, Tensor]:
        return super().snapshot(compact) | {name: self.tensors[name].clone() for name in self._sharded}

    @contextmanager
    def swapped(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        with super().swapped(values):
            self._exchange(values)
            try:
                yield
            finally:
                self._exchange(values)

    def joined(self, name: str, values: Tensor) -> Tensor:
        if (parameter := self._sharded.get(name)) is None or not values.ndim:
            return values
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        return full_tensor(DTensor.from_local(values, parameter.device_mesh, parameter.placements, **layout))  # type: ignore[arg-type]

    def own_part(self, name: str, values: Tensor) -> Tensor:
        if name not in self._sharded or not values.ndim:
            return values
        sharded: Any = sharded_like(self._sharded[name], values)
        return sharded.to_local()

    def _exchange(self, values: Mapping[str, Tensor]) -> None:
        """Swap this worker's slices with `values`, in place, because FSDP holds on to their storage."""
        for name in self._sharded:
            if (own := self.tensors[name]) is not values[name]:
                kept = own.clone()
                own.copy_(values[name])
                values[name].copy_(kept)


def _needing_gradient(_: nn.Module, __: object, output: Tensor) -> Tensor:
    """Make the embeddings' output require a gradient, so that FSDP's collectives come in one order on all workers."""
    return output.requires_grad_().clone() if torch.is_grad_enabled() and not output.requires_grad else output
