"""Compares two passes through a model layer by layer, so that each kernel is judged on the same inputs.

Rounding errors grow on their way through a model. In bf16 they can change a gradient by its own size, and a comparison
of end results must then either pass wrong kernels or fail right ones. So the first pass records each layer's output
and that output's gradient. A later pass measures its own values against them, and goes on with the recorded ones.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Site(NamedTuple):
    """Names one tensor that is compared between two passes, such as a layer's output in one of its calls."""

    name: str  # plural, for a notice: "the outputs of model.norm"
    call: int = 0


class Tracker:
    """Records the tensors of one pass or, given the `expected` ones of an earlier pass, measures their errors.

    With `jitter`, each value that the pass goes on with is moved at random by about one rounding. The errors then show
    how far rounding alone can move each tensor.
    """

    def __init__(self, expected: Mapping[Site, Tensor] | None = None, jitter: bool = False) -> None:
        self.values: dict[Site, Tensor] = {}
        self._expected, self._errors, self._calls = expected, dict[Site, Tensor](), Counter[str]()
        self._generator = torch.Generator().manual_seed(0) if jitter else None

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """In this block, record or compare the output of each layer that has weights, and that output's gradient."""
        with ExitStack() as hooks:
            for name, layer in model.named_modules():
                if layer._parameters:
                    hooks.callback(layer.register_forward_hook(partial(self._visit_layer, name)).remove)
            yield

    def visit(self, site: Site, values: Tensor) -> Tensor:
        """Record a tensor, or measure its error against the earlier pass, and return the values to go on with."""
        values = values.detach()
        if self._expected is None:
            self.values[site] = values.contiguous()  # a strided sample would keep its whole tensor
        elif site in self._expected:  # a fused kernel may skip a layer
            self._errors[site] = relative_error(values, self._expected[site])
            values = self._expected[site]
        if self._generator:
            noise = torch.randn(values.shape, generator=self._generator).to(values.device)
            return (values * (1 + noise * torch.finfo(values.dtype).eps / 2)).to(values.dtype)
        return values

    def errors(self) -> dict[Site, float]:
        """Return the relative error of each compared tensor, in the order of the pass."""
        return dict(zip(self._errors, torch.stack(list(self._errors.values())).tolist(), strict=True))

    def _visit_layer(self, name: str, layer: nn.Module, inputs: object, output: object) -> object:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        call, self._calls[name] = self._calls[name], self._calls[name] + 1
        replaced = output.clone()  # the model may change it in place
        replaced.data.copy_(self.visit(Site(f"the outputs of {name}", call), output))
        if replaced.requires_grad:
            replaced.register_hook(partial(self.visit, Site(f"the gradients at the output of {name}", call)))
        return replaced


def relative_error(found: Tensor, expected: Tensor) -> Tensor:
    """Return the root mean square of the difference, as a share of the spread of `expected`.

    It is infinite if only `found` has values that are not finite, and 0 if `expected` has any.
    """
    expected = expected.float()
    spread = (expected - 0.99 * expected.mean()).norm()  # values that are all alike still have their rounding
    error = (found - expected).norm() / spread.clamp(min=1e-30)
    return torch.where(spread.isfinite(), error.nan_to_num(torch.inf, torch.inf), 0.0)
