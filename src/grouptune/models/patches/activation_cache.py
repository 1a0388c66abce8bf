"""Keeps the sampler's matrix products for the update, so that the policy computes a token once per step.

The update needs a forward pass to build its autograd graph, but on the weights that sampled, that pass
would repeat the sampler's products. Here each linear layer hands back what it gave the sampler, and only
its backward pass does arithmetic.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from grouptune.backends.backend import Backend
from grouptune.backends.budget import Budget
from grouptune.backends.recomputation import recomputable
from grouptune.backends.reference.linear import Lora
from grouptune.models.patches.install import Patch, Stage, replacing, wrapping
from grouptune.models.patches.layers import plain_linear_layers
from grouptune.tree.prefix_tree import Run

SAMPLER_CHECK_EVERY = 25  # steps. This often, one micro-batch is also scored without the cache, as a check


def cached_layers(trunk: nn.Module) -> list[nn.Linear]:
    """Return the layers whose outputs are worth keeping. LoRA's own are cheap, and would double the cache."""
    adapted = [layer for layer in trunk.modules() if isinstance(layer, LoraLayer)]
    thin = {part for layer in adapted for part in (*layer.lora_A.values(), *layer.lora_B.values())}
    return [layer for layer in plain_linear_layers(trunk) if layer not in thin]


class ActivationCache:
    """Stores the linear layers' outputs during sampling, so that the update need not compute them again.

    It holds as many micro-batches of `budget` tokens as the backend finds worthwhile. Later tokens are computed twice,
    and so are all if there is no `budget`.
    """

    def __init__(self, trunk: nn.Module, backend: Backend, budget: Budget | None) -> None:
        self._backend, self._budget = backend, budget
        self._layers = cached_layers(trunk) if budget and backend.runtime.cached_micro_batches else []
        self._outputs: dict[nn.Linear, Tensor] = {}  # [capacity + 1, width] each. The last row takes what does not fit
        self._capacity = self._used = self.weights_version = 0
        self._rows: dict[tuple[int, ...], NDArray[np.int64]] = {}  # of each finished sequence
        self._free: list[int] = []  # rows that were given back
        self._owes_check = self.is_recording = False

    @property
    def is_used(self) -> bool:
        return bool(self._layers)

    @contextmanager
    def one_step(self, weights_version: int) -> Iterator[None]:
        """Keep activations inside this block, which spans sampling and the update on the same weights."""
        if self._budget and not self._outputs:
            self._capacity = self._backend.runtime.cached_micro_batches * self._budget.size
        self.weights_version = weights_version
        self.is_recording, self._owes_check = self.is_used, weights_version % SAMPLER_CHECK_EVERY == 0
        try:
            yield
        finally:
            self.is_recording, self._used, self._rows, self._free = False, 0, {}, []

    def bytes_for(self, tokens: int) -> int:
        """Return the memory that the cache takes once this many tokens have been sampled in a step."""
        return sum(outputs[:tokens].nbytes for outputs in self._outputs.values())

    def release_memory(self) -> None:
        """Free the stored activations, and store no more until the next training step."""
        self.is_recording, self._outputs, self._rows = False, {}, {}

    def take_rows(self, tokens: int, padded: int) -> NDArray[np.int64]:
        """Reserve a cache row for each token of the next sampling pass. Padding and overflow share a spare row."""
        rows, reused, self._free = np.full(padded, self._capacity), self._free[:tokens], self._free[tokens:]
        fresh = np.arange(self._used, self._used + tokens - len(reused))
        rows[: len(reused)], rows[len(reused) : tokens] = reused, fresh.clip(max=self._capacity)
        self._used += len(fresh) if self.is_recording else 0
        return rows

    def give_back(self, rows: NDArray[np.int64]) -> None:
        """Let later tokens have these cache rows, whose own tokens no episode holds."""
        if self.is_recording:
            self._free += rows[rows < self._capacity].tolist()

    @contextmanager
    def recording(self, rows: Tensor) -> Iterator[list[Patch]]:
        """Yield the patches for one sampling pass that store the linear layers' outputs in these cache rows."""
        calls = Counter[nn.Linear]()

        def record(layer: nn.Linear, forward: Callable[..., Tensor], *inputs: object) -> Tensor:
            output = forward(*inputs)
            is_by_token = output.shape[:-1] == (1, len(rows))
            calls[layer] += 1 if is_by_token else 2
            if is_by_token:
                if layer not in self._outputs:
                    shape = self._capacity + 1, output.shape[-1]
                    self._outputs[layer] = self._backend.runtime.allocate_cache(shape, output.dtype)
                self._backend.kernels.scatter_rows(self._outputs[layer], rows, output[0])
            return output

        if not self.is_recording:
            yield []
            return
        yield [wrapping(Stage.ACTIVATION_CACHE, layer, "forward", partial(record, layer)) for layer in self._layers]
        # A layer that runs twice in a pass, or on only some tokens as an expert does, cannot be replayed.
        self._layers = [layer for layer in self._layers if calls[layer] == 1]

    def remember(self, tokens: Sequence[int], rows: NDArray[np.int64]) -> None:
        """Record which cache rows hold the activations of a finished sequence's tokens."""
        if self.is_recording:
            self._rows[tuple(tokens)] = rows

    def take_check(self) -> bool:
        """Return True if the sampler is due to be checked against a pass without the cache, and clear that request."""
        owes_check, self._owes_check = self._owes_check, False
        return owes_check

    def replaying(self, runs: Mapping[tuple[int, ...], Run]) -> list[Patch]:
        """Return patches that make the update reuse the stored outputs, or none if a sequence was not recorded."""
        if not all(tokens in self._rows or tokens[:-1] in self._rows for tokens in runs):
            return []
        rows = torch.from_numpy(np.concatenate([self._rows_of(tokens)[run.start :] for tokens, run in runs.items()]))
        missing = (rows == self._capacity).nonzero().flatten()  # the tokens that came when the cache was full
        replay = partial(self._replay, rows, missing)
        return [replacing(Stage.ACTIVATION_CACHE, layer, "forward", partial(replay, layer)) for layer in self._layers]

    def _rows_of(self, tokens: tuple[int, ...]) -> NDArray[np.int64]:
        """Return a sequence's cache rows, with the spare row for a last token that the sampler never read."""
        return self._rows[tokens] if tokens in self._rows else np.append(self._rows[tokens[:-1]], self._capacity)

    def _replay(
        self, rows: Tensor, missing: Tensor, layer: nn.Linear, inputs: Tensor, lora: Lora | None = None
    ) -> Tensor:
        """Return a layer's stored outputs, with the gradients of computing them."""
        linear, outputs = self._backend.kernels.linear, self._outputs[layer]

        def gather() -> Tensor:
            return self._backend.kernels.gather_rows(outputs, rows)[None]

        def completed() -> Tensor:
            own = lora._replace(dropped=lora.dropped[:, missing]) if lora and lora.dropped is not None else lora
            computed = linear(inputs.index_select(1, missing), layer.weight, layer.bias, own)
            return gather().index_copy_(1, missing, computed)

        result = linear(inputs, layer.weight, layer.bias, lora, completed if len(missing) else gather)
        return result if len(missing) else recomputable(result, gather)
