"""Writes a model as a GGUF file for llama.cpp, and refuses any model that llama.cpp would run wrongly."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.export.gguf_tokenizer import add_tokenizer, tokenizer_obstacle
from grouptune.export.stop_texts import single_stop_tokens
from grouptune.export.tokenizer_settings import gguf_chat_template
from grouptune.export.usage import Usage

# transformers' model types, which llama.cpp knows by the same names.
FAMILIES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
ROPE_KEYS = {  # the supported kinds of rotary embedding, and the settings that each may have
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}


def require_gguf_support(config: PreTrainedConfig, codec: Codec) -> None:
    """Raise InputError if llama.cpp would not run this model, or tokenize its text, as transformers does."""
    if obstacle := _model_obstacle(config) or tokenizer_obstacle(codec):
        raise InputError(
            f"this model cannot be written as GGUF: {obstacle}. Export it without --gguf, and try llama.cpp's "
            "convert_hf_to_gguf.py on that folder."
        )


def _model_obstacle(config: PreTrainedConfig) -> str | None:
    if (family := config.model_type) not in FAMILIES:
        return f"its type is {family}, and the known ones are {', '.join(FAMILIES)}"
    if getattr(config, "auto_map", None):
        return "it comes with code of its own"
    rope = {key: value for key, value in config.rope_parameters.items() if value is not None}
    kind = rope.get("rope_type", "default")
    extra = rope.keys() - {"type", "rope_type", "rope_theta"} - ROPE_KEYS.get(kind, set())
    is_square = _head_size(config) * config.num_attention_heads == config.hidden_size
    has_biases = family == "qwen2" or config.attention_bias
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    obstacles = {
        f"its activation is {config.hidden_act}, and llama.cpp would use silu": config.hidden_act != "silu",
        f"its rotary embedding is of the kind {kind}": kind not in ROPE_KEYS
        or (kind == "llama3" and family != "llama"),
        f"its rotary embedding sets {min(extra, default='')}": extra,
        "it has a sliding window, which llama.cpp would ignore": has_window,
        "its attention has biases, which llama.cpp would ignore": family == "qwen3" and has_biases,
        "its attention has biases, and its heads together are not as wide as the model": has_biases and not is_square,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def write_gguf(file: Path, model: PreTrainedModel, dtype: torch.dtype, codec: Codec, usage: Usage) -> None:
    """Write a model, its tokenizer and its chat template to a GGUF file. Norms and biases stay in fp32."""
    require_gguf_support(model.config, codec)
    writer = gguf.GGUFWriter(file, model.config.model_type)
    writer.add_file_type(TYPES[dtype][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model.config)
    add_tokenizer(writer, codec, model.config.vocab_size, single_stop_tokens(codec, usage.stop))
    writer.add_chat_template(gguf_chat_template(codec, usage))
    writer.add_float32("general.sampling.temp", 0.0)  # greedy by default, as the model was evaluated

    # The header lists all tensors. They are then converted one at a time, so that no second copy is in memory.
    tensors = [(name, values, dtype if values.ndim == 2 else torch.float32) for name, values in _tensors(model)]
    for name, values, kind in tensors:
        writer.add_tensor_info(name, values.shape, None, values.numel() * kind.itemsize, TYPES[kind][0])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, values, kind in tensors:
            if model.config.model_type == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
                # For this family llama.cpp rotates neighbouring numbers of a head, and transformers its two halves.
                values = values.unflatten(0, (-1, 2, _head_size(model.config) // 2)).transpose(1, 2).flatten(0, 2)
            writer.write_tensor_data(values.to(kind).contiguous().view(torch.uint8).numpy())
    finally:
        writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(_head_size(config))
    rope = config.rope_parameters
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if (kind := rope.get("rope_type")) in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's weights under llama.cpp's names, without a head that is tied to the embeddings."""
    config = model.config
    names = gguf.get_tensor_name_map(FAMILIES[config.model_type], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        if not (own := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise InputError(f"this model cannot be written as GGUF: llama.cpp has no place for its tensor {name}")
        yield own, parameter.detach()
    if config.rope_parameters.get("rope_type") == "llama3":  # llama.cpp divides the plain frequencies by these
        size = _head_size(config)
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
