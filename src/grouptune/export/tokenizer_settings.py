"""Configure an exported tokenizer so that other programs prompt the model and parse its answers as training did."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grouptune.core.episodes import THINK_TAGS
from grouptune.core.errors import InputError
from grouptune.data.chat.call_formats import CALL_FORMATS
from grouptune.data.chat.call_reader import CallReader
from grouptune.data.chat.chat_template import ASKING
from grouptune.data.chat.codec import Codec
from grouptune.export.older_readers import editing_json
from grouptune.export.usage import Usage
from grouptune.models.loading.pretrained import ModelInfo


def set_chat_defaults(info: ModelInfo, usage: Usage) -> None:
    """Make the chat template write what training added to it: a system message, template arguments and a BOS token."""
    if not usage.is_chat:
        return
    own, codec = info.tokenizer.chat_template, Codec(info.tokenizer, info.stop_ids)
    prelude = "".join(
        f"{{%- if {key} is not defined or {key} is none %}}{assignment}{{%- endif %}}"
        for key, assignment in _assignments(usage).items()
    )
    if (content := usage.system) is not None:
        parts = [{"type": "text", "text": content}]
        system = {"role": "system", "content": parts if codec.template.needs_parts else content}
        prelude += (
            "{%- if messages[0]['role'] not in ['system', 'developer'] %}"
            f"{{%- set messages = [{_literal(system)}] + messages %}}{{%- endif %}}"
        )
    # `apply_chat_template` adds no BOS by itself. Even an empty text keeps Jinja from trimming the template's start.
    bos = codec.show(codec.encode(""))
    lacking = "" if codec.template.attempt([ASKING]).startswith(bos) else bos
    prelude += f"{{{{- {_literal(lacking)} }}}}" if prelude or lacking else ""
    new = {name: prelude + text for name, text in own.items()} if isinstance(own, dict) else prelude + own
    info.tokenizer.chat_template = (info.processor or info.tokenizer).chat_template = new


def gguf_chat_template(codec: Codec, usage: Usage) -> str:
    """Return the chat template for a GGUF file. A model that was trained on bare text gets one that adds nothing."""
    if not usage.is_chat:
        return "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    # Defaults are not enough: llama.cpp and Ollama pass their own `enable_thinking` with every request.
    return "".join(_assignments(usage).values()) + codec.tokenizer.get_chat_template()


def _assignments(usage: Usage) -> dict[str, str]:
    """Return by name the Jinja statements that set the run's template arguments."""
    kwargs = usage.template_kwargs
    return {key: f"{{%- set {key} = {_literal(value)} %}}" for key, value in kwargs.items() if key.isidentifier()}


def _literal(value: Any) -> str:
    """Write a JSON value as a Jinja expression, in which text cannot be taken for code."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def set_response_template(codec: Codec, family: str, usage: Usage) -> None:
    """Tell `transformers serve` and `pipeline` how the model writes tool calls, unless they know it already."""
    if not usage.is_chat:
        return
    try:
        form = CallReader(codec, family, usage.call_format).format
    except InputError:  # its chat template has no tools, or writes calls in a way that training cannot read either
        return
    if isinstance(form, str):
        codec.tokenizer.response_template = _response_template(codec, CALL_FORMATS[form])
    elif usage.call_format:
        codec.tokenizer.response_template = form


def _response_template(codec: Codec, calls: Mapping[str, Any]) -> dict[str, Any]:
    """Build a response template that reads all that `generate` returns, with its stop token and any padding."""
    marks, tokenizer = codec.reasoning_marks or THINK_TAGS, codec.tokenizer
    ends = [*tokenizer.convert_ids_to_tokens(sorted(codec.stop_ids)), tokenizer.pad_token, *codec.stop_strings]
    end = "|".join(re.escape(text) for text in dict.fromkeys(ends) if text) or "(?!)"
    # No answer holds these. In a stream, a Qwen3-Coder call may be closed before its last tag has come.
    dropped = [re.escape(text.strip()) for text in (marks.bridge, marks.answer_start, "</tool_call>") if text.strip()]

    def pattern(edge: str) -> str:
        return calls.get(f"{edge}_pattern") or (re.escape(calls[edge]) if edge in calls else "(?!)")

    closing = pattern("close").replace(r"\Z", rf"(?={end}|\Z)")
    return {
        "defaults": {"role": "assistant"},
        # The answer starts where the prompt ends, or at a mark of reasoning that the prompt ends with.
        "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(marks.start.strip())}\s*)?\Z)",
        "fields": {
            "reasoning_content": {"open": marks.start.strip(), "close": marks.end.strip()},
            "tool_calls": {key: value for key, value in calls.items() if key not in ("open", "close")}
            | {"open_pattern": rf"\s*(?:{pattern('open')})", "close_pattern": f"{closing}|(?={end})"},
            "content": {"repeats": True, "join": "", "close_pattern": "|".join([end, *dropped])},
        },
    }


def show_written_tokens(folder: Path, codec: Codec) -> None:
    """Clear the "special" mark of a saved tokenizer's tokens that belong to an answer's text, such as <verdict>.

    Rewards saw such tokens in training, and `pipeline` and servers would drop them from the answer.
    """
    added, named = codec.tokenizer.added_tokens_decoder.values(), codec.tokenizer.special_tokens_map.values()
    shown = {token.content for token in added if token.special and token.content not in codec.template.source}
    if not (shown := shown - codec.control_tokens - {*named}) or not (folder / "tokenizer.json").is_file():
        return
    with (
        editing_json(folder / "tokenizer.json") as definition,
        editing_json(folder / "tokenizer_config.json") as config,
    ):
        for token in (*definition["added_tokens"], *config.get("added_tokens_decoder", {}).values()):
            token["special"] &= token["content"] not in shown
        if isinstance(extra := config.get("extra_special_tokens"), list):
            config["extra_special_tokens"] = [token for token in extra if token not in shown]
