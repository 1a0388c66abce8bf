"""Write the starter recipes of `grouptune init`.

Each is a folder in `starters/` with a NAME.toml, whose first line says what it is for. The folder may also hold a
warm-start recipe NAME-sft.toml and Python files. Any other file in it is sample data.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

from grouptune.core.errors import InputError, suggestion

STARTERS = {
    folder.name: folder
    for folder in sorted(Path(__file__).with_name("starters").iterdir())
    if (folder / f"{folder.name}.toml").is_file()
}


@dataclass(frozen=True)
class Written:
    """The files that were written for a starter, with paths relative to the folder that they are in."""

    recipes: list[Path]  # in the order in which they run
    code: list[Path]
    samples: list[Path]
    own_data: list[Path]  # data files that existed already, in which case no samples are written


def summary(name: str) -> str:
    """Return the line that says what a starter recipe teaches."""
    return (STARTERS[name] / f"{name}.toml").read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def write_starter(name: str, folder: Path) -> Written:
    """Copy a starter's files into `folder`, and overwrite nothing."""
    if name not in STARTERS:
        raise InputError(f"there is no starter {name!r}. {suggestion(name, STARTERS)}")
    source = STARTERS[name]
    paths = [path.relative_to(source) for path in source.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    paths.sort(key=str)  # NAME-sft.toml comes before NAME.toml
    recipes, code = ([path for path in paths if path.suffix == suffix] for suffix in (".toml", ".py"))
    if taken := [path for path in (*recipes, *code) if (folder / path).exists()]:
        raise InputError(f"{folder / taken[0]} exists already")
    samples = [path for path in paths if path not in (*recipes, *code)]
    own_data = [path for path in samples if (folder / path).exists()]
    written = Written(recipes, code, [] if own_data else samples, own_data)
    try:
        for path in (*written.samples, *code, *recipes):
            (folder / path).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / path, folder / path)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}") from None
    return written
