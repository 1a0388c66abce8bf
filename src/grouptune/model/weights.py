"""Full-precision master weights behind a model that computes in any dtype."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

SAMPLED_PER_TENSOR = 256
_masters = WeakIdKeyDictionary()  # None for a parameter that is its own master, which it would keep alive


def master_of(parameter: Tensor) -> Tensor | None:
    """For a backward pass on the CPU that adds its gradient there by itself."""
    if parameter not in _masters or not parameter.is_cpu:
        return None
    return parameter if (master := _masters[parameter]) is None else master


def gradient_of(master: Tensor) -> Tensor:
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    return master.grad


class MasterWeights:
    """Casts a model to `dtype`, and keeps its trainable values in fp32 for the optimizer.

    In bf16 a step of 1e-6 on a weight of 0.02 rounds to nothing. In fp32 the masters are the model's
    own parameters and cost no memory.
    """

    sliced: Collection[str] = ()  # the masters of which this worker has only a part

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.tensors: dict[str, Tensor] = {}  # the masters
        self._parameters: dict[str, Tensor] = {}  # the model's own, under the same names
        self._own_dtypes: dict[Tensor, torch.dtype] = {}
        self._hooks = []
        # Parameters only: buffers such as rotary frequencies must keep their precision.
        for name, parameter in model.named_parameters():
            if type(parameter) is not nn.Parameter or not parameter.is_floating_point():  # quantised
                continue
            compute_dtype = torch.float32 if stays_fp32(model, name, dtype) else dtype
            self._own_dtypes[parameter] = parameter.dtype
            if parameter.requires_grad:
                self._parameters[name] = self.tensors[name] = parameter
                _masters[parameter] = None
                if compute_dtype != torch.float32:
                    master = self.tensors[name] = parameter.detach().float().requires_grad_()
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master)))
                    _masters[parameter] = master
            parameter.data = parameter.data.to(compute_dtype)

    @torch.no_grad()
    def refresh_model(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not self.tensors[name]:
                parameter.copy_(self.tensors[name])

    def collect_gradients(self) -> None:
        """Onto the masters. Here the backward pass has done that."""

    def drop_gradients(self) -> None:
        self.collect_gradients()
        for tensor in (*self.tensors.values(), *self._parameters.values()):
            tensor.grad = None

    def joined(self, name: str, values: Tensor) -> Tensor:
        """Values of a master's shape, such as Adam's, from all workers."""
        return values

    def own_part(self, name: str, values: Tensor) -> Tensor:
        return values

    def snapshot(self) -> dict[str, Tensor]:
        """The trainable values as the model computes with them. Under LoRA that is the adapter alone."""
        return {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    @contextmanager
    def swapped(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the model on other trainable values, with no copying."""
        own = {name: parameter.data for name, parameter in self._parameters.items()}
        for name, parameter in self._parameters.items():
            parameter.data = values[name].data
        try:
            yield
        finally:
            for name, parameter in self._parameters.items():
                parameter.data = own[name]

    def in_full_precision(self) -> AbstractContextManager[None]:
        """For saving and loading: the model's parameters are the masters."""
        return self.swapped(self.tensors)

    def release(self) -> None:
        """Give the model back in the dtypes that it came in, with the trained values."""
        for hook in self._hooks:
            hook.remove()
        masters = {parameter: self.tensors[name] for name, parameter in self._parameters.items()}
        for parameter, dtype in self._own_dtypes.items():
            _masters.pop(parameter, None)
            parameter.grad = masters.get(parameter, parameter).grad = None
            parameter.data = masters.get(parameter, parameter).data.to(dtype)

    def unrounded(self) -> AbstractContextManager[None]:
        """After `release`: the model with the masters again, for each parameter that nobody has changed since."""
        values = {}
        for name, parameter in self._parameters.items():
            master = self.tensors[name]
            is_rounded = parameter.device == master.device and torch.equal(parameter, master.to(parameter.dtype))
            values[name] = master if is_rounded else parameter
        return self.swapped(values)

    def sample(self) -> Tensor:
        """An even sample of the masters, to notice change by: a whole copy would cost as much as a step."""
        return _sample(self.tensors.values())


def digest_of(model: PreTrainedModel) -> str:
    """Of its trainable values, before their precision is lowered."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return hashlib.sha256(_sample(trainable).cpu().numpy().tobytes() if trainable else b"").hexdigest()


def _sample(tensors: Iterable[Tensor]) -> Tensor:
    flat = (tensor.detach().reshape(-1) for tensor in tensors)
    return torch.cat([values[:: len(values) // SAMPLED_PER_TENSOR | 1].float() for values in flat])


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in fp32."""
    if parameter.grad is None:
        return
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def stays_fp32(model: PreTrainedModel, name: str, dtype: torch.dtype) -> bool:
    """The same exceptions that `from_pretrained` makes for this dtype."""
    modules = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        modules |= set(model._keep_in_fp32_modules or ())
    return any(module in name for module in modules)
