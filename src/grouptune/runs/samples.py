"""The sampled answers: one file of JSON lines for each step and each evaluation."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from grouptune.core.files import to_json, write_file
from grouptune.core.redaction import redacted
from grouptune.core.samples import SavedGroup

SAMPLES_FOLDER = "samples"


def write_samples(run: Path, kind: str, step: int, groups: Sequence[SavedGroup]) -> None:
    if records := [{**vars(group), "answers": list(map(vars, group.answers))} for group in groups]:
        lines = (to_json(record) + "\n" for record in redacted(records))
        write_file(run / SAMPLES_FOLDER / f"{quote(kind, safe='')}-{step:06d}.jsonl", "".join(lines))


def drop_samples_after(run: Path, step: int) -> None:
    for file in (run / SAMPLES_FOLDER).glob("*.jsonl"):
        if (ours := re.fullmatch(r"(?:train|eval.*)-(\d{6,})", file.stem)) and int(ours[1]) > step:
            file.unlink()
