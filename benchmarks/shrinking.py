"""Makes a tiny random model of any family of causal language models, from the family's default config."""

import dataclasses
import math
import re
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from grouptune.models.vision.families import takes_images

VOCABULARY, LAYERS, WIDTH, HEADS, HEAD_SIZE = 128, 4, 32, 4, 8
CONTEXT = 64  # like a real one, it is shorter than a packed tree
WINDOW = 20  # like a real one, it is longer than the start-up probe's texts
MOST_VALUES = 20_000_000

# The value for each whole number of a config, by the first pattern that matches its whole name.
SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?|.*_vocab(_size(_base)?)?": VOCABULARY,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": CONTEXT,
    r".*window(_size|_len)?|local_attention|attention_chunk_size|.*_attn_chunk_length": WINDOW,
    r"index_topk|indexer_budget|floor_scale|log_scaling_n_floor|rel_extent": WINDOW,
    r"(mamba_)?chunk_size": 16,
    r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|num_blocks|depth": LAYERS,
    r"max_window_layers|num_kv_shared_layers|attn_layer_period|_?sliding_window_pattern|layer_group_size": 2,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset|n_group|topk_group|num_expert_group|n_groups": 1,
    r"(n_mamba|mamba_n|mamba_num)_heads": 2 * HEADS,
    r"(swa_)?num_(key_value|kv)_heads|kv_n_heads|linear_num_key_heads|num_query_groups|o_groups": HEADS // 2,
    r".*heads|n_head": HEADS,
    r"qk_head_dim": 2 * HEAD_SIZE,
    r".*head_?(dim|size)|.*d_head|dim_head|kv_channels|query_pre_attn_scalar|rotary_dim": HEAD_SIZE,
    r".*d_state|.*state_size": HEAD_SIZE,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|zero_expert_num": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r".*rank|hidden_size_per_layer_input|router_hidden_size": 16,
    r".*(intermediate|ffn_hidden|feed_forward)_size(_mlp)?|.*ffn_dim|d_inner|n_inner|dff|dim_ff": 48,
    r".*hidden_size(_global)?|d_model|n_embd|.*emb(ed|edding)?(_proj)?_(dim|size)|lru_width|dim_model_base": WIDTH,
    r"adapter_(in_dim|out_dim|input_size)|base_channels": WIDTH,
}
SETTINGS = {"is_decoder": True, "use_sliding_window": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# With few heads, many keys score exactly 0 in an indexer, and the stock model's choice among them is arbitrary.
SETTINGS |= {"index_n_heads": 32, "indexer_n_heads": 32}
# Some default configs leave these unset, though their models need them.
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "moe_intermediate_size")
INDEXER = {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": WINDOW}
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 2 * HEAD_SIZE},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hyperclovax": {"logits_scaling": 0.5},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_compression": 4, "index_num_local_tokens": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
}


def tiny_model(family: str, **changes: Any) -> PreTrainedModel:
    """In fp32 and with eager attention. Raises whatever the family raises if its shrunk config is not valid."""
    config = _shrunk(CONFIG_MAPPING[family], changes)
    kind = AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM
    with torch.device("meta"):
        skeleton = kind.from_config(config, attn_implementation="eager")
    if (values := sum(each.numel() for each in (*skeleton.parameters(), *skeleton.buffers()))) > MOST_VALUES:
        raise ValueError(f"the shrunk model still has {values:,} values")
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager", dtype=torch.float32)
    _enlarge_weights(model)
    return model.eval()


def _shrunk(kind: type[PreTrainedConfig], changes: dict[str, Any], default: Any = None) -> PreTrainedConfig:
    """Only the fields that change are given, so that the config derives the others from them."""
    overrides = OVERRIDES.get(kind.model_type, {}) | changes
    default = default or kind()
    values, settings = vars(default), {}
    for field in dataclasses.fields(kind):
        name, value = field.name, values.get(field.name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(type(value), overrides.pop(name, {}), value).to_dict()
        elif name in SETTINGS:
            settings[name] = SETTINGS[name]
        elif name in ("layer_types", "mlp_layer_types", "layers_block_type") and value:
            kinds = list(dict.fromkeys(value))  # each kind of layer, however late the real model has its first
            settings[name] = (kinds * LAYERS)[:LAYERS]
        elif name == "rope_parameters" and value:
            settings[name] = _shrunk_rope(value)
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            settings[name] = VOCABULARY - 1
        elif name in NEEDED and value is None:
            settings[name] = _size(name)
        elif type(value) is int and field.default is not None and (size := _size(name)):
            # A window that spans the real context spans the shrunk one.
            is_unbounded = size == WINDOW and value >= (values.get("max_position_embeddings") or math.inf)
            settings[name] = CONTEXT if is_unbounded else min(value, size)
    if "qk_rope_head_dim" in settings and "num_key_value_heads" in settings:  # latent attention has no groups
        settings["num_key_value_heads"] = HEADS
    return kind(**settings | overrides)


def _size(name: str) -> int | None:
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)


def _shrunk_rope(rope: dict[str, Any]) -> dict[str, Any]:
    small = {"original_max_position_embeddings": WINDOW, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    return {
        name: _shrunk_rope(value) if isinstance(value, dict) else value if value == 1 else small.get(name, value)
        for name, value in rope.items()
    }


@torch.no_grad()
def _enlarge_weights(model: PreTrainedModel) -> None:
    """With the usual small weights, a wrong mask or position or a leaking state would hardly change the logits."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a slow decay, so that a recurrent state lasts
            parameter.uniform_(0.05, 0.5).log_()
        elif parameter.ndim < 2:
            parameter.add_(0.1 * torch.randn_like(parameter))
        elif parameter.is_floating_point():
            parameter.normal_(std=0.4 if "conv" in name and parameter.ndim == 3 else 0.15)
