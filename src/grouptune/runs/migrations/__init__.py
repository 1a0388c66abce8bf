"""Upgrades the files of runs that an earlier release stored. No other code knows that older formats exist.

A file is upgraded in memory each time it is read, and never on disk, so opening a run cannot damage it. A run that
trains on writes its new files in the present format, and each checkpoint says which format it has.
"""

from pathlib import Path
from typing import Any, Literal

from grouptune.core.errors import InputError
from grouptune.runs.migrations import format_1
from grouptune.runs.migrations.added_keys import with_added_keys

FORMAT_VERSION = 2

Kind = Literal["record", "manifest", "progress"]
# The functions that turn each kind of file from one format into the next. They are given the file's folder too.
UPGRADES = {
    1: {"record": format_1.upgrade_record, "manifest": format_1.upgrade_manifest, "progress": format_1.upgrade_progress}
}


def upgraded(kind: Kind, content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the content of a run's JSON file in the present format, or raise InputError if its format is newer."""
    version = content.get("format_version", 1)
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}, which needs a newer grouptune")
    for older in range(version, FORMAT_VERSION):
        content = UPGRADES[older][kind](content, folder)
    return with_added_keys(content) if kind == "record" else content
