"""Keeps fp32 master copies of the trainable weights of a model that computes in a lower precision."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.backends.backend import Backend
from grouptune.backends.gradients import gradient_of
from grouptune.core import interrupts

SAMPLED_PER_TENSOR = 256
ALIGNMENT = 128  # values. A reduction's rounding may depend on where its tensor starts

T = TypeVar("T")


class MasterWeights:
    """Casts a model to `dtype`, and keeps its trainable values in fp32 for the optimizer.

    In bf16 a step of 1e-6 on a weight of 0.02 rounds to nothing. In fp32 the masters are the model's
    own parameters and cost no memory. A parameter's `.grad` is fp32 in any case, and its master shares it.
    """

    sliced: Collection[str] = ()  # the masters of which this worker has only a part
    is_sharded = False  # if so, all workers must make every pass together

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.tensors: dict[str, Tensor] = {}  # the masters
        self.parameters: dict[str, Tensor] = {}  # the model's own, under the same names
        self._own_dtypes: dict[Tensor, torch.dtype] = {}
        self._gradient_buffers: dict[str, Tensor] = {}
        # Parameters only: buffers such as rotary frequencies must keep their precision.
        for name, parameter in model.named_parameters():
            if type(parameter) is not nn.Parameter or not parameter.is_floating_point():  # quantised
                continue
            compute_dtype = torch.float32 if stays_fp32(model, name, dtype) else dtype
            self._own_dtypes[parameter] = parameter.dtype
            if parameter.requires_grad:
                self.parameters[name] = self.tensors[name] = parameter
                if compute_dtype != torch.float32:
                    self.tensors[name] = parameter.detach().float().requires_grad_()
                    parameter.grad, parameter.grad_dtype = None, torch.float32  # micro-batches add up in fp32
            parameter.data = parameter.data.to(compute_dtype)

    def run(self, compute: Callable[[], T]) -> T:
        """Call `compute`, which makes one pass through the model. A sharded model gathers its weights for that."""
        return compute()

    def gathered(self) -> AbstractContextManager[None]:
        """Return a context in which this worker holds the whole model, for any number of passes."""
        return nullcontext()

    @torch.no_grad()
    def refresh_model(self) -> None:
        """Copy the fp32 master weights into the model, rounded to its compute dtype."""
        for name, parameter in self.parameters.items():
            if parameter is not self.tensors[name]:
                parameter.copy_(self.tensors[name])

    def fingerprint(self) -> object:
        """Return a value that changes when the model's trainable weights are edited, frozen or thawed."""
        own = list(self.parameters.values())
        # `_version` misses edits through `.data`. A sample of the values catches those, unless they are sparse.
        return [(each._version, each.requires_grad) for each in own], own and _sample(own).cpu().numpy().tobytes()

    @torch.no_grad()
    def adopt_edits(self) -> None:
        """Copy a user's edits of the model's weights into the fp32 masters.

        Unedited values keep their full precision.
        """
        for name, parameter in self.parameters.items():
            if (master := self.tensors[name]) is not parameter:
                master.copy_(master.where(master.to(parameter.dtype) == parameter, parameter))

    def reserve_gradients(self, backend: Backend) -> None:
        """Allocate the gradients' memory once for the whole run, so that steps do not fragment the heap."""
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters.values()]
        buffers = backend.runtime.allocate_cache([sum(sizes)], torch.float32).split(sizes) if sizes else ()
        self._gradient_buffers = {
            name: buffer[: parameter.numel()].view(parameter.shape)
            for (name, parameter), buffer in zip(self.parameters.items(), buffers, strict=True)
            if parameter.is_contiguous()
        }

    def start_gradients(self) -> None:
        """Give each trainable parameter that has no gradient a zero one, in the reserved memory."""
        for name, buffer in self._gradient_buffers.items():
            if self.parameters[name].grad is None:
                self.parameters[name].grad = buffer.zero_()

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass has left gradients since they were last dropped."""
        return any(parameter.grad is not None for parameter in self.parameters.values())

    def collect_gradients(self) -> None:
        """Make each master weight share the gradient of its parameter in the model."""
        for name, parameter in self.parameters.items():
            self.tensors[name].grad = parameter.grad

    def gradients(self) -> dict[str, Tensor]:
        """Return the master weights' gradients by name. An unused weight gets zeros, so its momentum still acts."""
        self.start_gradients()
        for parameter in self.parameters.values():
            gradient_of(parameter)
        self.collect_gradients()
        return {name: gradient_of(tensor) for name, tensor in self.tensors.items()}

    def drop_gradients(self) -> None:
        self.collect_gradients()
        for tensor in (*self.tensors.values(), *self.parameters.values()):
            tensor.grad = None

    def joined(self, name: str, values: Tensor) -> Tensor:
        """Gather the workers' slices of a tensor that is sharded like the named weight. Unsharded, return it as is."""
        return values

    def own_part(self, name: str, values: Tensor) -> Tensor:
        """Return this worker's slice of a whole tensor that is to be sharded like the named weight."""
        return values

    def snapshot(self, compact: bool = False) -> dict[str, Tensor]:
        """Return a copy of the model's trainable weights, which under LoRA are the adapter's alone.

        With `compact`, fp32 values are kept in bf16 where that loses nothing, as for most published models.
        """
        copy = _compact_copy if compact else torch.clone
        return {name: copy(parameter.detach()) for name, parameter in self.parameters.items()}

    def restored(self, snapshot: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Return a context in which the model computes with an earlier snapshot of its trainable weights.

        Values that were kept in bf16 are cast to fp32 in the gradients' memory, if that is not in use.
        """
        values = dict(snapshot)
        for name, parameter in self.parameters.items():
            if values[name].dtype != parameter.dtype:
                is_idle = parameter.grad is None and name in self._gradient_buffers
                values[name] = self._gradient_buffers[name].copy_(values[name]) if is_idle else values[name].float()
        return self.swapped(values)

    @contextmanager
    def swapped(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Make the model compute with other values of its trainable weights inside this block, without copying."""
        own = {name: parameter.data for name, parameter in self.parameters.items()}
        with interrupts.protected():  # or the checkpoint after an interrupt could hold some of the other values
            for name, parameter in self.parameters.items():
                parameter.data = values[name].data
            try:
                yield
            finally:
                for name, parameter in self.parameters.items():
                    parameter.data = own[name]

    def in_full_precision(self) -> AbstractContextManager[None]:
        """Return a context in which the model's parameters are the fp32 masters, for saving and loading."""
        return self.swapped(self.tensors)

    def release(self) -> None:
        """End training, and leave the model with the trained values in the dtypes that it had at the start."""
        self._gradient_buffers = {}
        masters = {parameter: self.tensors[name] for name, parameter in self.parameters.items()}
        for parameter, dtype in self._own_dtypes.items():
            master = masters.get(parameter, parameter)
            parameter.grad = master.grad = None
            parameter.data = master.data.to(dtype)
            if master is not parameter:
                parameter.grad_dtype = None  # any, so that it follows a later cast of the model

    def unrounded(self) -> AbstractContextManager[None]:
        """After `release`, return a context in which the model has its fp32 masters again, except in edited tensors."""
        values = {}
        for name, parameter in self.parameters.items():
            master = self.tensors[name]
            is_rounded = parameter.device == master.device and torch.equal(parameter, master.to(parameter.dtype))
            values[name] = master if is_rounded else parameter
        return self.swapped(values)

    def sample(self) -> Tensor:
        """Return a small, evenly spaced sample of the master weights, for measuring the size of an update cheaply."""
        return _sample(self.tensors.values())


def digest_of(parameters: Sequence[Tensor]) -> str:
    """Hash a sample of these weights. Call this before they are cast to a lower precision."""
    samples = (_sample([each]) for each in parameters)  # one at a time, as reading an 8-bit weight widens all of it
    return hashlib.sha256(b"".join(sample.cpu().numpy().tobytes() for sample in samples)).hexdigest()


def _sample(tensors: Iterable[Tensor]) -> Tensor:
    flat = (tensor.detach().reshape(-1) for tensor in tensors)
    return torch.cat([values[:: len(values) // SAMPLED_PER_TENSOR | 1].float() for values in flat])


def _compact_copy(values: Tensor) -> Tensor:
    is_exact = values.dtype == torch.float32 and torch.equal((narrow := values.bfloat16()).float(), values)
    return narrow if is_exact else values.clone()


def stays_fp32(model: PreTrainedModel, name: str, dtype: torch.dtype) -> bool:
    """Return whether transformers keeps the named parameter in fp32 when it loads the model in `dtype`."""
    modules = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        modules |= set(model._keep_in_fp32_modules or ())
    return any(module in name for module in modules)
