"""The sampled answers: one file of JSON lines for each step and each evaluation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from grouptune.core.files import to_json, write_file
from grouptune.core.redaction import redacted

SAMPLES_FOLDER = "samples"
SHOWN_GROUPS = 6  # of each file, in the report
MAX_CHARACTERS = 1200  # of a text in the report, and of a saved gold answer


@dataclass(frozen=True)
class SavedAnswer:
    text: str
    length: int  # in tokens
    stop: str
    reward: float  # the weighted total; NaN if unscored
    rewards: dict[str, float]
    extra: dict[str, Any]  # what rewards passed to log_extra
    boxes: list[list[float]] = field(default_factory=list)  # in fractions of the image
    messages: list[dict[str, Any]] = field(default_factory=list)  # of a conversation: role, content and reward
    parts: dict[str, float] = field(default_factory=dict)  # of the environment's reward

    @property
    def transcript(self) -> str:
        return prompt_text(self.messages) if self.messages else self.text


@dataclass(frozen=True)
class SavedGroup:
    row: int  # counts from 0 among the rows in use
    prompt: str | list[dict[str, Any]]
    answers: list[SavedAnswer]
    images: list[str] = field(default_factory=list)  # small JPEGs in base64, if the report shows this group
    boxes: list[list[float]] = field(default_factory=list)  # the gold ones
    gold: dict[str, str] = field(default_factory=dict)  # the row's gold answer, by column


def content_text(content: Any, image: str = "[image] ") -> str:
    """A message's content as text. If it is a list of parts, each image becomes `image`."""
    return "".join(part.get("text", image) for part in content) if isinstance(content, list) else str(content)


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {content_text(message.get('content'))}" for message in prompt)


def shortened(text: str) -> str:
    """Cut the middle out of a long text. The end stays, because it holds the question or the final answer."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"


def write_samples(run: Path, kind: str, step: int, groups: Sequence[SavedGroup]) -> None:
    if records := [{**vars(group), "answers": list(map(vars, group.answers))} for group in groups]:
        lines = (to_json(record) + "\n" for record in redacted(records))
        write_file(run / SAMPLES_FOLDER / f"{quote(kind, safe='')}-{step:06d}.jsonl", "".join(lines))


def drop_samples_after(run: Path, step: int) -> None:
    for file in (run / SAMPLES_FOLDER).glob("*.jsonl"):
        if (ours := re.fullmatch(r"(?:train|eval.*)-(\d{6,})", file.stem)) and int(ours[1]) > step:
            file.unlink()
