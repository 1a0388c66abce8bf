"""Makes the backend compute the attention of a vision tower."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import FastPath
from grouptune.models.patches.install import Patch, Stage, attention_implementation, replacing

TOWER_ATTENTION = "grouptune_tower"


def tower_attention_patches(model: PreTrainedModel, backend: Backend) -> list[Patch]:
    config = getattr(model.config, "vision_config", None)
    if FastPath.TOWER_ATTENTION not in backend.fast_paths or not config or config._attn_implementation != "sdpa":
        return []
    # A tower passes no keywords on to its attention function, so that finds the backend on the layer.
    layers = [layer for layer in model.modules() if getattr(layer, "config", None) is config]
    tags = [replacing(Stage.KERNELS, layer, "grouptune_backend", backend) for layer in layers]
    return [attention_implementation(config, TOWER_ATTENTION), *tags]


def tower_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute a vision tower's attention on the backend if it is plain and unmasked, and else with SDPA.

    The inputs are [tiles, heads, patches, size], and the output is [tiles, patches, heads, size].
    """
    backend: Backend | None = getattr(module, "grouptune_backend", None)
    is_plain = attention_mask is None and not options.get("dropout") and query.shape == key.shape
    if backend is None or not is_plain or options.get("is_causal", getattr(module, "is_causal", True)):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return backend.kernels.attend_tiles(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5), None


AttentionInterface.register(TOWER_ATTENTION, tower_attention)
AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)
