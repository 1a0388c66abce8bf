"""Tiny random vision-language models with their processors, and the stock model on its own processor as an oracle."""

import copy
from unittest import mock

import numpy as np
import PIL.Image
import tiny
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SPECIAL += ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEXT = {**tiny.GATED, "vocab_size": tiny.VOCABULARY, "initializer_range": 0.15, "head_dim": 8}
TEXT |= {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
ENCODER = {**tiny.SHAPE, "intermediate_size": 24, "image_size": 16, "patch_size": 4, "initializer_range": 0.15}
QWEN_TEXT = {**TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
QWEN_ENCODER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32, "initializer_range": 0.15}
IDEFICS = {
    "text_config": {"model_type": "llama", **TEXT},
    "vision_config": ENCODER,
    "scale_factor": 2,
    "pad_token_id": 0,
}
LATER_QWEN = {**QWEN_ENCODER, "intermediate_size": 24, "out_hidden_size": 32}
SHARING = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "qwen2_vl": {"text_config": QWEN_TEXT, "vision_config": {**QWEN_ENCODER, "embed_dim": 16}},
    "qwen2_5_vl": {
        "text_config": QWEN_TEXT,
        "vision_config": {**LATER_QWEN, "window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": {
        "text_config": QWEN_TEXT,
        "vision_config": {**LATER_QWEN, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": {
        "text_config": {**TEXT, **tiny.DELTA_RULE, "head_dim": 32, "rope_parameters": QWEN_TEXT["rope_parameters"]},
        "vision_config": {**LATER_QWEN, "num_position_embeddings": 16},
    },
}
NOT_SHARING = {
    "llava": {"text_config": {"model_type": "llama", **TEXT}, "vision_config": ENCODER, "vision_feature_layer": -1},
    # An image's tokens see each other in both directions.
    "gemma3": {"text_config": {**TEXT, "query_pre_attn_scalar": 8}, "vision_config": ENCODER, "mm_tokens_per_image": 4},
}


def template(mark):
    """Like the published ones, it reads lists of parts only."""
    parts = "{% for p in message.content %}{% if p.type == 'image' %}MARK{% else %}{{ p.text }}{% endif %}{% endfor %}"
    return tiny.CHAT_TEMPLATE.replace("{{ message.content }}", parts.replace("MARK", mark))


def make_processor(family):
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    if family.startswith("qwen"):
        size = {"shortest_edge": 64, "longest_edge": 40 * 40}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
        chat = template("<|vision_start|><|image_pad|><|vision_end|>")
        kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL") + "Processor"
        if transformers.is_torchvision_available():
            videos = getattr(transformers, f"{'Qwen3' if '3' in kind else 'Qwen2'}VLVideoProcessor")()
            return getattr(transformers, kind)(images, tokenizer, videos, chat_template=chat)
        return _without_videos(getattr(transformers, kind))(images, tokenizer, chat_template=chat)
    chat = template("<image>")
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        return transformers.LlavaProcessor(images, tokenizer, 4, "default", chat, num_additional_image_tokens=1)
    if family == "gemma3":
        marks = {"boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>", "image_token": "<image>"}
        tokenizer._set_model_specific_special_tokens(marks)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, template("<|vision_start|>"), image_seq_length=4)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=chat)


def _without_videos(kind):
    """Qwen's own processor, less the one part of it that needs torchvision."""

    class WithoutVideos(kind):
        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

        def __init__(self, images, tokenizer, chat_template):
            setup = transformers.ProcessorMixin.__init__
            with mock.patch.object(
                transformers.ProcessorMixin, "__init__", lambda *parts, **rest: setup(*parts[:3], **rest)
            ):
                super().__init__(images, tokenizer, chat_template=chat_template)

    return WithoutVideos


def make_model(family, seed=0):
    ids = make_processor(family).tokenizer.convert_tokens_to_ids
    marks = {"image_token_id": ids("<image>")}
    if family.startswith("qwen"):
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        marks = {f"{key}_token_id": ids(f"<|{name}|>") for key, name in names.items()}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **copy.deepcopy((SHARING | NOT_SHARING)[family]), **marks)
    config.initializer_range = 0.15
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    if family == "gemma3":  # it starts as zeros, which would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.15)
    return tiny.remembering(model).to(tiny.DEVICE).eval()


def save_model(folder, family="idefics3"):
    make_model(family).save_pretrained(folder)
    make_processor(family).save_pretrained(folder)
    return str(folder)


def photo(seed, size=(40, 24)):
    """Smooth, so that it survives JPEG."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize(size, PIL.Image.Resampling.BILINEAR)


def stock_logprobs(model, processor, text, photos, answer, temperature=1.0):
    """Of the token ids `answer`, after a user's message with `photos` and `text`."""
    chat = [{"role": "user", "content": [*({"type": "image"} for _ in photos), {"type": "text", "text": text}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=[prompt], images=[photos] if photos else None, return_tensors="pt").to(model.device)
    start, ids = inputs["input_ids"].shape[1], torch.tensor([answer], device=model.device)
    for name, tail in (("input_ids", ids), ("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(ids) + tail], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]
