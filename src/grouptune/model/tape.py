"""Keeps the sampler's matrix products for the update, so that the policy computes a token once per step.

The update needs a forward pass to build its autograd graph, but on the weights that sampled, that pass
would repeat the sampler's products. Here each linear layer hands back what it gave the sampler, and only
its backward pass does arithmetic.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from grouptune.model.layers import linear_layers, replaced_forwards
from grouptune.model.layout import Layout
from grouptune.model.native.linear import Linear


class Tape:
    """Holds the first `capacity` tokens that the sampler computes. It is void once the weights change.

    One tape serves a whole run: allocated anew for each step, its buffers would scatter the heap.
    """

    def __init__(self, model: nn.Module, capacity: int) -> None:
        self._capacity = capacity
        self._layers = linear_layers(model)
        self._outputs: dict[nn.Linear, Tensor] = {}  # [capacity, width] each
        self._written = dict.fromkeys(self._layers, 0)
        self._pass = range(0)  # the rows of the current forward pass
        self.padding = 0  # its further tokens, which are not kept
        self._rows: dict[tuple[int, ...], NDArray[np.int64]] = {}  # of each finished sequence

    def clear(self) -> None:
        self._written, self._pass, self._rows = dict.fromkeys(self._layers, 0), range(0), {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(self._record))
            yield

    @contextmanager
    def noting(self, steps: list[Callable[[], object]]) -> Iterator[None]:
        """Add the tape's own work to a pass that is being recorded."""
        with ExitStack() as hooks:
            for layer in self._layers:
                hook = layer.register_forward_hook(lambda *call: steps.append(partial(self._record, *call)))
                hooks.enter_context(hook)
            yield

    def begin_pass(self, tokens: int) -> range:
        """The rows that the next forward pass will fill."""
        self._pass, self.padding = range(self._pass.stop, self._pass.stop + tokens), 0
        return self._pass

    def remember(self, tokens: Sequence[int], rows: NDArray[np.int64]) -> None:
        if rows.max() < self._end:
            self._rows[tuple(tokens)] = rows

    @contextmanager
    def replaying(self, layout: Layout) -> Iterator[bool]:
        """Around a forward pass over `layout`, which runs as usual if a token of it is not on the tape.

        Yields whether the tape is in use.
        """
        forwards = {}
        if layout.sequences and all(tokens in self._rows for tokens, _ in layout.sequences):
            rows = torch.from_numpy(np.concatenate([self._rows[tokens][new:] for tokens, new in layout.sequences]))
            whole = (layer for layer in self._layers if self._written[layer] == self._end)
            forwards = {layer: partial(self._replay, layer, rows) for layer in whole}
        with replaced_forwards(forwards):
            yield bool(forwards)

    @property
    def _end(self) -> int:
        return min(self._pass.stop, self._capacity)

    def _record(self, layer: nn.Linear, _: object, output: Tensor) -> None:
        start, end = self._pass.start, self._end
        if start >= end:
            return
        # A layer that runs twice in a pass, or on chosen tokens as an expert does, cannot be replayed.
        if self._written[layer] != start or output.shape[:-1] != (1, len(self._pass) + self.padding):
            self._written[layer] = -1
            return
        if layer not in self._outputs:
            self._outputs[layer] = output.new_empty((self._capacity, output.shape[-1]))
        output, size = output.contiguous(), output.nbytes // output.shape[1]  # slices would cost more than the copy
        ctypes.memmove(self._outputs[layer].data_ptr() + start * size, output.data_ptr(), (end - start) * size)
        self._written[layer] = end

    def _replay(self, layer: nn.Linear, rows: Tensor, inputs: Tensor) -> Tensor:
        def known() -> Tensor:
            output = inputs.new_empty((1, len(rows), layer.out_features), dtype=self._outputs[layer].dtype)
            torch.index_select(self._outputs[layer], 0, rows, out=output[0])
            return output

        return Linear.apply(inputs, layer.weight, layer.bias, known)
