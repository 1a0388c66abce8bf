"""Provides TRL's functions for reshaping rows, which scripts map over their data sets."""

import os
from collections.abc import Mapping
from typing import Any

import datasets

from grouptune.core.errors import InputError
from grouptune.data.layouts.layout import shared_start

ANSWER_COLUMNS = ("completion", "chosen", "rejected")
TEXT_COLUMNS = ("prompt", *ANSWER_COLUMNS, "messages")
SHAREGPT_KEYS = {"from": "role", "value": "content"}


def is_conversational(example: Mapping[str, Any]) -> bool:
    """Return True if the row's texts are lists of messages with roles."""
    return any(_starts_with_keys(example.get(column), "role") for column in TEXT_COLUMNS)


def is_conversational_from_value(example: Mapping[str, Any]) -> bool:
    """Return True if the row is a chat in ShareGPT's form, with `from` and `value` keys."""
    return _starts_with_keys(example.get("conversations"), *SHAREGPT_KEYS)


def _starts_with_keys(chat: Any, *keys: str) -> bool:
    return isinstance(chat, list) and bool(chat) and isinstance(chat[0], dict) and chat[0].keys() >= set(keys)


def maybe_convert_to_chatml(example: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row with ShareGPT's keys renamed to `messages`, `role` and `content`."""

    def renamed(message: Any) -> Any:
        return {SHAREGPT_KEYS.get(k, k): v for k, v in message.items()} if isinstance(message, dict) else message

    row = {"messages" if column == "conversations" else column: value for column, value in example.items()}
    return row | {key: list(map(renamed, row[key])) for key in TEXT_COLUMNS if isinstance(row.get(key), list)}


def apply_chat_template(
    example: Mapping[str, Any], processing_class: Any = None, tools: Any = None, **template_kwargs: Any
) -> dict[str, Any]:
    """Render a row's chats as text. `messages` becomes `text`, and an answer becomes the text after its prompt."""
    template = template_kwargs.pop("tokenizer", processing_class)  # its name in earlier versions of TRL
    options = {"tools": tools or None, "tokenize": False, **(example.get("chat_template_kwargs") or {})}

    def render(chat: list[Any], **more: Any) -> str:
        return template.apply_chat_template(chat, **options | template_kwargs | more)

    if not is_conversational(example):
        raise InputError(f"apply_chat_template needs a list of messages in one of: {', '.join(TEXT_COLUMNS)}")
    if "messages" in example:
        return {"text": render(example["messages"])}
    chat = example.get("prompt", [])
    texts = {column: render(chat + example[column]) for column in ANSWER_COLUMNS if column in example}
    if chat:
        is_open = chat[-1]["role"] == "assistant"
        asked = render(chat, add_generation_prompt=not is_open, continue_final_message=is_open)
        # A template may open a turn in another way than it shows a finished one.
        prompt = os.path.commonprefix([asked, *texts.values()])  # noqa: RUF071
        texts = {"prompt": prompt} | {column: text.removeprefix(prompt) for column, text in texts.items()}
    return texts | ({"label": example["label"]} if "label" in example else {})


def maybe_apply_chat_template(
    example: Mapping[str, Any], processing_class: Any = None, tools: Any = None, **template_kwargs: Any
) -> Mapping[str, Any]:
    """Render a row's chats as text with the chat template, or return a row without chats as it is."""
    if not is_conversational(example):
        return example
    return apply_chat_template(example, processing_class, tools, **template_kwargs)


def extract_prompt(example: Mapping[str, Any]) -> dict[str, Any]:
    """Move the common start of `chosen` and `rejected` into `prompt`. Each answer keeps at least its last item."""
    chosen, rejected = example["chosen"], example["rejected"]
    fork = max(shared_start([chosen, rejected]), 0)
    if fork and chosen[fork] != rejected[fork] and chosen[fork - 1] == " ":  # a space is part of the next token
        fork -= 1
    return {"prompt": chosen[:fork], "chosen": chosen[fork:], "rejected": rejected[fork:]}


def maybe_extract_prompt(example: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move the common start of a pair's answers into `prompt`, unless the row has a prompt or is no pair."""
    if "chosen" not in example or "rejected" not in example:
        return example
    has_prompt = "prompt" in example and isinstance(example["prompt"], str) == isinstance(example["chosen"], str)
    return example if has_prompt else extract_prompt(example)


def unpair_preference_dataset(dataset: Any, **map_kwargs: Any) -> Any:
    """Turn each preference pair into two rows with a `completion`, and a `label` that is True for the chosen one."""

    def unpaired(batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        others = {column: values * 2 for column, values in batch.items() if column not in ("chosen", "rejected")}
        labels = [is_good for is_good in (True, False) for _ in batch["chosen"]]
        return others | {"completion": batch["chosen"] + batch["rejected"], "label": labels}

    return dataset.map(unpaired, batched=True, remove_columns=["chosen", "rejected"], **map_kwargs)


def maybe_unpair_preference_dataset(dataset: Any, num_proc: int | None = None, desc: str | None = None) -> Any:
    """Turn each preference pair into two labelled rows, or return a data set without pairs as it is."""
    split = next(iter(dataset.values())) if isinstance(dataset, datasets.DatasetDict) else dataset
    if not {"chosen", "rejected"} <= set(split.column_names):
        return dataset
    return unpair_preference_dataset(dataset, num_proc=num_proc, desc=desc)
