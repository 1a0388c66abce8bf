"""Computes softmax attention on a prefix tree, as an attention function that is registered with transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import AttentionOptions, AttentionPlan, DecodePlan
from grouptune.models.mixers.protocol import MixerDecodePlan, MixerPlan, NodeCache
from grouptune.models.patches.install import Patch, Stage, attention_implementation, replacing
from grouptune.tree.prefix_tree import Run

TREE_ATTENTION = "grouptune_tree"

P = TypeVar("P", bound=AttentionPlan)


# Many models pass no keywords on to their attention function, so the current pass is handed over here.
_current = SimpleNamespace()


@dataclass(frozen=True)
class _Pass(Generic[P]):
    plan: P
    config: PreTrainedConfig
    windows: list[int | None]  # by layer, or a single one for all

    def patches(self, cache: NodeCache | None) -> list[Patch]:
        return [
            attention_implementation(self.config, TREE_ATTENTION),
            replacing(Stage.MIXERS, _current, "tree_pass", (self, cache)),
        ]


class _DecodePass(_Pass[DecodePlan]):
    def update(self, runs: Sequence[Run]) -> None:
        self.plan.update(runs)

    def pause(self, is_idle: Tensor) -> None:
        """Do nothing. Unlike a recurrent layer, attention has no state that a finished sequence could overwrite."""

    def advance(self) -> None:
        self.plan.advance()


class AttentionMixer:
    """Makes each token attend to its ancestors in the prefix tree, and caches keys and values for decoding."""

    def __init__(self, config: PreTrainedConfig, backend: Backend) -> None:
        self._config, self._backend = config, backend

    def plan(self, runs: Sequence[Run], from_cache: bool) -> MixerPlan:
        return _Pass(self._backend.kernels.plan_attention(runs, from_cache), self._config, self._windows())

    def plan_decoding(self, rows: int, longest_path: int) -> MixerDecodePlan:
        assert self._backend.capture is not None
        return _DecodePass(self._backend.capture.plan_decoding(rows, longest_path), self._config, self._windows())

    def _windows(self) -> list[int | None]:
        """Return each layer's sliding window from the config, because some models apply it only through the mask."""
        window = getattr(self._config, "sliding_window", None) or None
        kinds = getattr(self._config, "layer_types", None)
        return [window if kind == "sliding_attention" else None for kind in kinds] if kinds else [window]


def tree_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,  # [1, key_heads, tokens, size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    tree_pass, cache = _current.tree_pass
    window = tree_pass.windows[module.layer_idx if len(tree_pass.windows) > 1 else 0]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if cache is not None:
        key, value = cache.write(key), cache.write(value)
    output = tree_pass.plan.attend(query, key, value, AttentionOptions(scale, window, softcap, s_aux, dropout))
    return output[None], None  # [1, tokens, heads, size]


AttentionInterface.register(TREE_ATTENTION, tree_attention)
