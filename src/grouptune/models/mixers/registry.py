"""Chooses the mixers that a model's layers need to run on the prefix tree."""

from transformers import PreTrainedModel

from grouptune.backends.backend import Backend
from grouptune.models.mixers.attention import AttentionMixer
from grouptune.models.mixers.convolution import ConvolutionMixer
from grouptune.models.mixers.delta_rule import DeltaRuleMixer
from grouptune.models.mixers.protocol import Mixer
from grouptune.models.mixers.recurrent import RecurrentMixer, torch_code
from grouptune.models.mixers.state_space import StateSpaceMixer
from grouptune.models.patches.install import Patch, Stage
from grouptune.models.patches.layers import source_modules

RECURRENT_MIXERS = ConvolutionMixer, DeltaRuleMixer, StateSpaceMixer
SCANS = DeltaRuleMixer, StateSpaceMixer
# For each name in a config's `layer_types`: the recurrent mixers that can run such a layer. Attention needs none.
LAYER_TYPES: dict[str, tuple[type[RecurrentMixer], ...]] = {
    **dict.fromkeys(["full_attention", "sliding_attention", "attention", "mlp", "moe"], ()),
    **dict.fromkeys(["linear_attention", "mamba", "hybrid"], SCANS),
    "conv": (ConvolutionMixer,),
}


def mixers_for(model: PreTrainedModel, backend: Backend) -> list[Mixer]:
    """Return the attention mixer, and a mixer for each kind of recurrent layer that the model's source defines."""
    found = {kind: source_modules(model, kind.function) for kind in RECURRENT_MIXERS}
    recurrent = [kind(sources, backend) for kind, sources in found.items() if sources]
    return [AttentionMixer(model.config.get_text_config(), backend), *recurrent]


def unserved_layer_types(model: PreTrainedModel) -> list[str]:
    """Return the layer types in a model's config that no mixer can run on the prefix tree."""

    def is_served(name: str) -> bool:
        kinds = LAYER_TYPES.get(name)
        return kinds is not None and (not kinds or any(source_modules(model, kind.function) for kind in kinds))

    names = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return sorted(name for name in names if not is_served(name))


def without_installed_kernels(model: PreTrainedModel) -> list[Patch]:
    """Return patches that make recurrent layers use their plain PyTorch code, which is exact in fp32."""
    return [
        Patch(Stage.KERNELS, source, kind.function, torch_code)
        for kind in RECURRENT_MIXERS
        for source in source_modules(model, kind.function)
    ]
