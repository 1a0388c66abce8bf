"""Whether an answer has the shape that was asked for."""

from collections.abc import Sequence
from typing import Any

from grouptune.core.episodes import Chat


def think_format_reward(completions: Sequence[Chat], lead_ins: Sequence[str] = (), **kwargs: Any) -> list[float]:
    """1 if the answer starts with its only <think> and closes it, else 0. A <think> that ends the prompt counts."""
    texts = (completion[0]["content"] for completion in completions)
    whole = [start + text for start, text in zip(lead_ins or [""] * len(completions), texts, strict=True)]
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in whole]
