"""Defines every kernel that a backend has, in plain PyTorch."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from grouptune.backends.protocol import AttentionPlan, Draws, FastPath, Projection
from grouptune.backends.reference.attention import BlockPlan
from grouptune.backends.reference.draws import race
from grouptune.backends.reference.head import ChunkedLogprobs
from grouptune.backends.reference.linear import Linear, Lora, TorchProducts
from grouptune.backends.reference.runtime import Runtime
from grouptune.tree.prefix_tree import Run

NORM_EPSILON = 1e-6  # of the delta rule's queries and keys, as flash-linear-attention has it


class Kernels:
    """Computes the layers of a model, its head and its draws, on any device.

    A faster backend derives from this class, lists its `fast_paths` and overrides their methods. It calls the method
    here when a fast path is off, or cannot read an input.
    """

    fast_paths: Sequence[FastPath] = ()
    timed_paths: Sequence[FastPath] = ()  # those that are slower than PyTorch on some devices, and must win a trial

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def name(self) -> str:
        return f"reference backend on {self._runtime.device.type}"

    def plan_attention(self, runs: Sequence[Run], from_cache: bool) -> AttentionPlan:
        """Plan attention for the runs' new nodes. Keys come from the KV cache, or else from this pass's own tokens."""
        return BlockPlan(runs, self._runtime.device, from_cache)

    def attend_tiles(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute a vision tower's attention on [tiles, patches, heads, size], in which a patch sees its whole tile."""
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2)

    def linear(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lora: Lora | None = None,
        known: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Compute a linear layer with an optional adapter. If given, `known()` supplies the output."""
        if known:
            return Linear.apply(inputs, weight, bias, known, TorchProducts(), *lora or ())
        return TorchProducts().adapted(inputs, weight, bias, lora)

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        """Divide the inputs by their root mean square over the last axis, and multiply by `weight + offset`."""
        unit = F.rms_norm(inputs.float(), inputs.shape[-1:], eps=epsilon)
        return (unit * (weight.float() + offset)).to(inputs.dtype) if offset else weight * unit.to(inputs.dtype)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def gelu(self, inputs: Tensor) -> Tensor:
        return F.gelu(inputs, approximate="tanh")

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply the rotary embedding to [batch, heads, tokens, size], with angles of [batch, tokens, size]."""
        low, high = values.chunk(2, dim=-1)
        return values * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]

    def convolve_step(
        self,
        inputs: Tensor,  # [rows, channels]
        weight: Tensor,  # [channels, width]
        bias: Tensor | None,
        states: Tensor,  # [slots, width - 1, channels]: the earlier inputs
        slots: Tensor,  # [2, rows]: row r reads state slots[0, r], and writes state slots[1, r]
    ) -> Tensor:
        """Compute a causal depthwise convolution for one new token of each row, and update the rows' states."""
        window = torch.cat([states.index_select(0, slots[0]), inputs[:, None]], dim=1)
        states[slots[1]] = window[:, 1:]
        return ((window.float() * weight.T).sum(1) + (0 if bias is None else bias)).to(inputs.dtype)

    def recur_step(
        self,
        query: Tensor,  # [rows, key heads, key size], like the key
        key: Tensor,
        value: Tensor,  # [rows, heads, size]
        log_decay: Tensor,  # [rows, heads] in fp32, like the rate
        rate: Tensor,
        states: Tensor,  # [slots, heads, key size, size]
        slots: Tensor,  # as in `convolve_step`
        is_delta_rule: bool,
    ) -> Tensor:
        """Update each row's linear-attention state to decay x state + rate x key value^T, and return state^T query.

        The delta rule also normalises the query and key, scales the query, and takes from the value what the decayed
        state already gives for the key.
        """
        query, key = (each.float().repeat_interleave(value.shape[1] // key.shape[1], dim=1) for each in (query, key))
        state, written = states.index_select(0, slots[0]).mul_(log_decay.exp()[..., None, None]), value.float()
        if is_delta_rule:
            query, key = (each * (each.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for each in (query, key))
            query, written = query * query.shape[-1] ** -0.5, written - (key[:, :, None] @ state)[:, :, 0]
        states[slots[1]] = state.addcmul_(key[..., None], (written * rate[..., None])[:, :, None])
        return (query[:, :, None] @ state)[:, :, 0].to(value.dtype)

    def scatter_rows(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        """Write the rows into the target at the given row numbers."""
        target.index_copy_(0, places, rows)

    def gather_rows(self, source: Tensor, places: Tensor) -> Tensor:
        """Return the rows of the source at the given row numbers, without a gradient."""
        return source.index_select(0, places)

    def logprobs(
        self, head: Projection, features: Tensor, rows: Tensor, tokens: Tensor, temperature: float, known: Tensor | None
    ) -> Tensor:
        """Return the fp32 log-prob of each `tokens[i]` after `features[rows[i]]`, without ever holding all logits.

        If the result is `known` from sampling on the same features, only the backward pass does any work.
        """
        return ChunkedLogprobs.apply(features, head.weight, head.bias, rows, tokens, head, temperature, known)

    def weigh_tokens(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the softmax of fp32 logits up to a factor for each row, with each row's log-normaliser and entropy."""
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        probabilities = logprobs.exp()
        normalisers = logits.amax(-1) / temperature - logprobs.amax(-1)
        return probabilities, normalisers, -(probabilities * logprobs).nansum(-1)

    def draw_tokens(
        self,
        logits: Tensor,
        temperature: float,
        candidates: Tensor | None,
        rows: Tensor,
        noise: Tensor,
        windows: Tensor | None,
    ) -> Draws:
        """Draw a token for each answer i from row `rows[i]` of the logits, or of the filtered `candidates` if given.

        `noise` is [answers, noise_width(vocabulary)] exponential random numbers. `windows`, [answers, 2], confines each
        draw to a range of the cumulative distribution.
        """
        weights, normalisers, entropies = self.weigh_tokens(logits, temperature)
        weights = weights if candidates is None else self.weigh_tokens(candidates, 1.0)[0]
        tokens, windows = race(weights, rows, noise, windows)
        return Draws(tokens, logits[rows, tokens] / temperature - normalisers[rows], entropies[rows], windows)
