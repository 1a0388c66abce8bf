"""Full-precision master weights behind a model that computes in any dtype."""

import hashlib
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

SAMPLED_PER_TENSOR = 256


class MasterWeights:
    """Takes an fp32 model, casts it to `dtype` and keeps the fp32 values for the optimizer.

    In bf16 a step of 1e-6 on a weight of 0.02 rounds to nothing. In fp32 the masters are the model's
    own parameters and cost no memory.
    """

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self._model = model
        self._copies: dict[Tensor, Tensor] = {}  # compute parameter -> its master
        self.tensors: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            master: Tensor = parameter
            if parameter.dtype != dtype and not _stays_fp32(model, name, dtype):
                master = parameter.detach().requires_grad_()
                # Parameters only: buffers such as rotary frequencies must keep their precision.
                parameter.data = parameter.data.to(dtype)
                if parameter.requires_grad:
                    self._copies[parameter] = master
                    parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            if parameter.requires_grad:
                self.tensors[name] = master

    @torch.no_grad()
    def refresh_model(self) -> None:
        for parameter, master in self._copies.items():
            parameter.copy_(master)

    def sample(self) -> Tensor:
        """An even sample of the masters, to notice change by: a whole copy would cost as much as a step."""
        flat = (tensor.detach().reshape(-1) for tensor in self.tensors.values())
        return torch.cat([values[:: len(values) // SAMPLED_PER_TENSOR | 1] for values in flat])

    def digest(self) -> str:
        return hashlib.sha256(self.sample().cpu().numpy().tobytes()).hexdigest()

    def state_dict(self) -> dict[str, Tensor]:
        """The model's state with the masters in place of their copies. Tied weights stay tied."""
        state = self._model.state_dict(keep_vars=True)
        return {name: self._copies.get(tensor, tensor).detach() for name, tensor in state.items()}


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in fp32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _stays_fp32(model: PreTrainedModel, name: str, dtype: torch.dtype) -> bool:
    """The same exceptions that `from_pretrained` makes for this dtype."""
    modules = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        modules |= set(model._keep_in_fp32_modules or ())
    return any(module in name for module in modules)
