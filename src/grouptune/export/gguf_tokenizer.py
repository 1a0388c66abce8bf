"""Writes a byte-level BPE tokenizer into a GGUF file.

The file cannot hold the rule that splits text into words, and only names one that is built into llama.cpp. With the
wrong rule, the model would silently read other tokens than it was trained on.
"""

import json
from collections.abc import Sequence
from typing import Any

import gguf

from grouptune.data.chat.codec import Codec

DIGITS, GPT2_WORDS = "each digit", "GPT-2's words"
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's pre-tokenizer names, by the sequence of splits and by the BPE model's `ignore_merges`.
SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((GPT2_WORDS,), False): "gpt-2",
    ((DIGITS, GPT2_WORDS), False): "smollm",
    ((WORDS % r"\p{N}",), False): "qwen2",
    ((WORDS % r"\p{N}{1,3}",), False): "smaug-bpe",
    ((WORDS % r"\p{N}{1,3}",), True): "llama-bpe",
}


def tokenizer_obstacle(codec: Codec) -> str | None:
    """Return the reason why llama.cpp could not tokenize as this tokenizer does, or None if it can."""
    definition = _definition(codec)
    model = definition.get("model", {})
    is_bytes = any(step["type"] == "ByteLevel" for step in _steps(definition.get("pre_tokenizer"), "pretokenizers"))
    has_marks = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type") != "BPE" or not is_bytes or has_marks:
        return "its tokenizer is not byte-level BPE, but SentencePiece or another kind"
    if not _splitter(definition):
        return "its tokenizer splits text by another rule than those of Llama 3, Qwen, SmolLM and GPT-2"
    if others := {step["type"] for step in _steps(definition["normalizer"], "normalizers")} - {"NFC"}:
        return f"its tokenizer changes text with {min(others)}, which llama.cpp would not"
    for token in definition["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            return f"its token {token['content']!r} depends on the spaces around it"
    return None


def add_tokenizer(writer: gguf.GGUFWriter, codec: Codec, rows: int, more_stops: Sequence[int]) -> None:
    """Add a tokenizer and its end tokens to a GGUF file, padded with unused tokens to the model's `rows`."""
    tokenizer, definition = codec.tokenizer, _definition(codec)
    known = {number: (text, gguf.TokenType.NORMAL) for text, number in definition["model"]["vocab"].items()}
    for token in definition["added_tokens"]:
        # llama.cpp hides a control token in an answer. Rewards saw all but those that frame or end a turn.
        is_control = token["content"] in codec.control_tokens or token["id"] in codec.stop_ids
        known[token["id"]] = token["content"], gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    tokens = [known.get(number, (f"[PAD{number}]", gguf.TokenType.UNUSED)) for number in range(rows)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(definition))
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])

    # A base model's own end token does not end a turn of the chat template that it was given.
    end = codec.turn_ends.answer
    first = tokenizer.convert_tokens_to_ids(end) if end else tokenizer.eos_token_id
    stops = sorted(codec.stop_ids, key=lambda stop: (stop != first, stop))
    slots = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id  # the format has no stop texts
    for add, stop in zip(slots, (*stops, *more_stops), strict=False):
        add(stop)
    # Without a BOS id in the file, llama.cpp would use token 11.
    for start in [token for token in (tokenizer.bos_token_id, *stops) if token is not None][:1]:
        writer.add_bos_token_id(start)
    writer.add_add_bos_token(bool(codec.encode("")))
    writer.add_add_eos_token(False)


def _definition(codec: Codec) -> dict[str, Any]:
    return json.loads(codec.tokenizer.backend_tokenizer.to_str()) if codec.tokenizer.is_fast else {}


def _splitter(definition: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for the tokenizer's way of splitting text into words, or None if it has none."""
    splits = []
    for step in _steps(definition["pre_tokenizer"], "pretokenizers"):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            splits += [GPT2_WORDS] * step["use_regex"]
        elif step["type"] == "Digits" and step["individual_digits"]:
            splits.append(DIGITS)
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            splits.append(step["pattern"].get("Regex"))
        else:
            return None
    return SPLITTERS.get((tuple(splits), definition["model"]["ignore_merges"]))


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Return a tokenizer's normalizer or pre-tokenizer as a list of steps, whether it has none, one or several."""
    return [] if stage is None else stage.get(key, [stage])
