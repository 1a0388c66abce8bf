"""Save a run's sampled answers, in one file of JSON lines for each step and each evaluation."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from grouptune.core.files import to_json, write_file
from grouptune.core.redaction import redacted
from grouptune.core.samples import SavedGroup

SAMPLES_FOLDER = "samples"


def write_samples(run: Path, kind: str, step: int, groups: Sequence[SavedGroup]) -> None:
    """Write the groups of one training step or evaluation to a file of their own, if there are any."""
    if groups:
        lines = (to_json(as_saved(group)) + "\n" for group in groups)
        write_file(run / SAMPLES_FOLDER / f"{quote(kind, safe='')}-{step:06d}.jsonl", "".join(lines))


def as_saved(group: SavedGroup) -> dict[str, Any]:
    """Return a group as a dict to save, with secrets hidden in what a reward or an environment produced."""
    saved = {**vars(group), "answers": list(map(vars, group.answers))}
    if not group.task:
        del saved["task"]
    if any(answer.messages for answer in group.answers):
        return dict(redacted(saved))
    return saved | {
        "answers": [each | {"extra": each["extra"] and redacted(each["extra"])} for each in saved["answers"]]
    }


def drop_samples_after(run: Path, step: int) -> None:
    """Delete the files of later steps, which a resumed run will write again."""
    for file in (run / SAMPLES_FOLDER).glob("*.jsonl"):
        if (ours := re.fullmatch(r"(?:train|eval.*)-(\d{6,})", file.stem)) and int(ours[1]) > step:
            file.unlink()
