"""What the engine asks of a device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.tree.prefix_tree import Run


class FastPath(StrEnum):
    """A part of a backend that can be left out if it fails the start-up comparison. The value names it in a notice."""

    ATTENTION = "The tree attention kernel"
    TOWER_ATTENTION = "The vision tower's attention kernel"
    LINEAR = "The linear layers' kernel"
    NORM = "The norm kernel"
    ACTIVATION = "The activation kernel"
    ROTATION = "The rotary embedding kernel"
    RECURRENCE = "The recurrent layers' decode kernel"
    INSTALLED_KERNELS = "The installed library for recurrent layers"  # such as flash-linear-attention
    HEAD = "The head's kernel"
    DRAWS = "The sampler's softmax kernel"
    MERGING = "The merged copy of the projections"
    CAPTURE = "The captured decode step"


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    dropout: float = 0.0


class AttentionPlan(Protocol):
    """Attention for the new nodes of some runs. It is made once for a forward pass, and serves all layers."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """From [tokens, heads, size] and twice [nodes, key_heads, size] to [tokens, heads, size]."""


class DecodePlan(AttentionPlan, Protocol):
    """A plan for one new token in each run, whose tensors keep their addresses so that a captured step can read it."""

    def update(self, runs: Sequence[Run]) -> None:
        """Become the plan for the first new node of each run."""

    def advance(self) -> None:
        """Move on to each run's next node, without the host. Only a backend that `decodes_in_bursts` is asked to."""


class Draws(NamedTuple):
    """[answers] each. Log-probs and entropies are after the temperature and before any filter."""

    tokens: Tensor
    logprobs: Tensor
    entropies: Tensor


@dataclass(frozen=True)
class Projection:
    """An output head: logits = softcap(scale x (features weight^T + bias)), for the first `vocabulary` ids."""

    weight: Tensor
    bias: Tensor | None
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, projected: Tensor) -> Tensor:
        """From the linear layer's output to fp32 logits."""
        logits = projected.float() if self.scale == 1 else projected.float() * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


class Backend(Protocol):
    """Every kernel takes any input: what its fast form cannot read, it computes as `reference` does."""

    device: torch.device
    dtype: torch.dtype  # to compute in
    fast_paths: Sequence[FastPath]
    timed_paths: Sequence[FastPath]  # those that are slower than PyTorch on some devices, and must win a trial
    ample_token_budget: int  # past this, a larger micro-batch is no faster
    cached_micro_batches: int  # whose activations are worth keeping from sampling for the update
    reserves_gradients: bool  # for the whole run. Otherwise their memory is free while sampling
    page_size: int  # of the KV cache, in nodes
    decodes_in_bursts: bool  # several tokens are decoded and drawn before the host reads any
    captures_outlive_caches: bool  # a captured step stays valid when a cache is resized or freed

    @property
    def name(self) -> str:
        """For the user, such as "cpu backend (AVX2), float32"."""

    def with_fast_paths(self, fast_paths: Collection[FastPath]) -> Self:
        """A copy with only these of its fast paths. With none, it gives the reference's numbers."""

    def total_memory(self) -> int:
        """This worker's share of the device, in bytes."""

    def free_memory(self) -> int:
        """The bytes that this worker may still take."""

    def memory_limit(self) -> int:
        """Return the most bytes that this worker could get, with none left for other programs."""

    def peak_memory(self) -> int: ...

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def release_memory(self) -> None:
        """Give the device back what the allocator holds unused."""

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zeros, for a large tensor that outlives many steps and may be used only in part."""

    def resize_cache(self, cache: Tensor, rows: int) -> Tensor:
        """The cache with its first rows, and zeros after them. With 0 rows, its memory is free."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The array on the device, without waiting for that. It may share the array's memory."""

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Start copying a tensor to the host, and return a function that waits for that copy alone and returns it."""

    def synchronize(self) -> None: ...

    def padded_size(self, size: int) -> int:
        """The number of tokens or rows to which a pass is padded, on a device that pays for each new shape."""

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        """Without `from_cache`, the runs are a whole tree in depth-first order, and a backward pass may follow."""

    def attend_tiles(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """For a vision tower, in which all patches of a tile see each other. All are [tiles, patches, heads, size]."""

    def linear(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, known: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """As `F.linear`. If the output is `known`, only the backward pass multiplies."""

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        """inputs / rms(inputs) x (weight + offset), over the last axis."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def gelu(self, inputs: Tensor) -> Tensor:
        """In its tanh form."""

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotary embedding of the two halves of [batch, heads, tokens, size], by the angles [batch, tokens, size]."""

    def convolve_step(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor
    ) -> Tensor:
        """One token of a causal depthwise convolution: [rows, channels], with a weight of [channels, width].

        `states` are the earlier inputs, [slots, width - 1, channels]. Row r reads slots[0, r] and writes slots[1, r].
        """

    def recur_step(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        rate: Tensor,
        states: Tensor,
        slots: Tensor,
        is_delta_rule: bool,
    ) -> Tensor:
        """One token of state = decay x state + rate x key value^T. Returns state^T query, in the shape of `value`.

        The query and key are [rows, key heads, key size], the value [rows, heads, size], the gates [rows, heads] in
        fp32, and `states` [slots, heads, key size, size]. `slots` are as above. The delta rule normalises the query
        and key, scales the query, and takes from the value what the decayed state already gives for the key.
        """

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        """target[places] = rows"""

    def gather_rows(self, source: Tensor, places: Tensor) -> Tensor:
        """source[places], without a gradient."""

    def logprobs(
        self, head: Projection, features: Tensor, rows: Tensor, tokens: Tensor, temperature: float, known: Tensor | None
    ) -> Tensor:
        """log p(tokens[i] | features[rows[i]]) in fp32, without ever holding all logits.

        If the result is `known` from sampling on the same features, only the backward pass does any work.
        """

    def weigh_tokens(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """For fp32 logits: weights in proportion to the probabilities, and each row's log-normaliser and entropy."""

    def draw_tokens(
        self, logits: Tensor, temperature: float, candidates: Tensor | None, rows: Tensor, noise: Tensor
    ) -> Draws:
        """Answer i draws from row rows[i] of the `candidates`' scores, or else of logits / temperature.

        `noise` is [answers, noise_width(vocabulary)] exponential random numbers.
        """

    def captured_rows(self, rows: int) -> int | None:
        """The batch size to which a decode step is padded so that it can be captured, or None if it is not."""

    def plan_decoding(self, rows: int, longest_path: int) -> DecodePlan:
        """For a captured step. Unless `captures_outlive_caches`, no path may be longer."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """A function that repeats the work of `step` on the same addresses, or None if its course may vary."""
