"""Describe the common formats of tool calls, so that transformers' response parser can read them."""

from collections.abc import Mapping
from typing import Any

from grouptune.core.episodes import ReasoningMarks


def _call(name: str, arguments: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


_NAME_THEN_ARGUMENTS = {"repeats": True, "transform": _call("{name}", "{content}")}
_LIST_OF_CALLS = {"transform_each": True, "transform": _call("{name}", "{arguments}")}

CALL_FORMATS: dict[str, dict[str, Any]] = {
    "hermes": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "repeats": True,
        "transform": {"type": "function", "function": "{content}"},
    },
    "qwen3-coder": {
        "open_pattern": r"(?:<tool_call>\s*)?<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>(?:\s*</tool_call>)?",
        "content": "xml-inline",
        # One line end on each side belongs to the tags. Other white space, such as indentation, is the value's.
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        **_NAME_THEN_ARGUMENTS,
    },
    "llama3": {  # a call has no tags, so only its keys tell it from an answer in JSON
        "open_pattern": (
            r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"parameters":'
        ),
        "close_pattern": r'\}\s*(?:\Z|;?\s*(?=\{\s*"(?:type|name)":[^{}]*"parameters":))',
        "content": "json",
        **_NAME_THEN_ARGUMENTS,
    },
    "mistral": {"open": "[TOOL_CALLS]", "content": "json", **_LIST_OF_CALLS},
    "mistral-v11": {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        **_NAME_THEN_ARGUMENTS,
    },
    "glm": {
        "open_pattern": r"<tool_call>(?P<name>[^<\s]+)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        **_NAME_THEN_ARGUMENTS,
    },
    "gemma4": {
        "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)(?=\{)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        **_NAME_THEN_ARGUMENTS,
    },
    "harmony": {  # the template names the function before the channel, and the models mostly after it
        "open_pattern": (
            r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^<\s]+)[\w ]*(?:<\|(?:channel|constrain)\|>[\w ]*)*"
            r"<\|message\|>"
        ),
        "close": "<|call|>",
        "content": "json",
        **_NAME_THEN_ARGUMENTS,
    },
    "lfm2": {
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "content": "python-call-list",
        **_LIST_OF_CALLS,
    },
}


def response_template(calls: Mapping[str, Any] | None, marks: ReasoningMarks) -> dict[str, Any]:
    """Build a response template for a format of calls, or for none. It parses a turn without header or stop token."""
    fields = {
        "reasoning_content": {"open": marks.start.strip(), "close": marks.end.strip()},  # calls in it are ignored
        **({"tool_calls": calls} if calls else {}),
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    }
    return {"start_anchor_pattern": r"\A", "fields": fields}
