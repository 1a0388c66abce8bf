"""The mixer for each type of layer."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from grouptune.backends.protocol import Backend
from grouptune.models.mixers.attention import AttentionMixer
from grouptune.models.mixers.protocol import Mixer

MIXERS: dict[str, Callable[[PreTrainedConfig, Backend], Mixer]] = {  # by the names in a config's `layer_types`
    "full_attention": AttentionMixer,
    "sliding_attention": AttentionMixer,
}


def layer_types(config: PreTrainedConfig) -> list[str]:
    """The distinct ones. A config that lists none is taken to have attention, which the start-up probe then tests."""
    return sorted(set(getattr(config, "layer_types", None) or ["full_attention"]))


def mixers_for(config: PreTrainedConfig, backend: Backend) -> list[Mixer]:
    return [make(config, backend) for make in dict.fromkeys(MIXERS[name] for name in layer_types(config))]
