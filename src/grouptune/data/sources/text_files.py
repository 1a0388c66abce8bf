"""Read text files, compressed or not, and keep their rows on disk."""

import bz2
import gzip
import io
import lzma
import mmap
import tempfile
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import datasets
import pyarrow

from grouptune.core.errors import InputError
from grouptune.data.sources.table import MAX_ROW_CHARACTERS, TOO_LONG, Table, with_progress

MAX_LINE = 6 * MAX_ROW_CHARACTERS  # JSON may spell a character with six
BYTE_ORDER_MARK = "\ufeff"


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise InputError(f"{path}: the archive holds {len(names)} files. Unpack it, and name those to read.")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pyarrow.input_stream, compression="zstd"),
    ".zip": _only_member,
}


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, such as ".jsonl" for "rows.JSONL.gz"."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file as text with its own line ends, and decompress it if its name says so."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    return io.TextIOWrapper(decompress(path) if decompress else path.open("rb"), encoding, newline="")


def read_lines(path: Path, encoding: str, limit: int = MAX_LINE) -> Iterator[str]:
    """Yield each line with its line end, and strip a byte order mark from any line, as joined files have several."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, limit), ""), 1):
            if len(line) == limit:
                raise InputError(f"{path}, line {number}: {TOO_LONG}")
            if number == 1 and "\0" in line[:4]:  # UTF-16 or UTF-32, whose bytes can be valid in other encodings
                raise UnicodeError
            yield line.removeprefix(BYTE_ORDER_MARK)


def table_of_lines(path: Path, encoding: str, parse: Callable[[str], Any]) -> Table:
    """Return a table with the row `parse(line)` for each line that is not blank."""
    lines = ((number, line.rstrip("\r\n")) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip())
    return table_on_disk(str(path), lines, parse, "line")


def table_on_disk(name: str, texts: Iterable[tuple[int, str]], parse: Callable[[str], Any], unit: str) -> Table:
    """Return a table with the row `parse(text)` for each numbered text. The texts go into a temporary file."""
    cache_folder().mkdir(parents=True, exist_ok=True)  # the system's temporary folder may be in memory
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        numbers, ends = array("q"), array("q", [file.write(b" ")])  # an empty file cannot be mapped
        for number, text in with_progress(texts, f"{name}: reading"):
            numbers.append(number)
            ends.append(ends[-1] + file.write(text.encode(errors="surrogatepass")))
        file.flush()
        records = _MappedTexts(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), ends)
    return Table(name, records, parse, unit, kept=range(len(numbers)), numbers=numbers)


def cache_folder() -> Path:
    """Return grouptune's folder in the cache of `datasets`."""
    return Path(datasets.config.HF_DATASETS_CACHE) / "grouptune"


@dataclass(frozen=True)
class _MappedTexts:
    content: mmap.mmap
    ends: Sequence[int]

    def __getitem__(self, index: int) -> str:
        return self.content[self.ends[index] : self.ends[index + 1]].decode(errors="surrogatepass")
