"""Read text files, compressed or not, and keep their rows on disk."""

import bz2
import gzip
import io
import lzma
import mmap
import tempfile
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator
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
    """Yield each line with its line end, and without a byte order mark, which joined files have inside as well."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, limit), ""), 1):
            if len(line) == limit:
                raise InputError(f"{path}, line {number}: {TOO_LONG}")
            if number == 1 and "\0" in line[:4]:  # UTF-16 or UTF-32, whose bytes can be valid in other encodings
                raise UnicodeError
            yield line.removeprefix(BYTE_ORDER_MARK)


def table_of_lines(path: Path, encoding: str, parse: Callable[[str], Any]) -> Table:
    """Return a table with the row `parse(line)` for each line that is not blank."""
    numbers = array("q")

    def lines() -> Iterator[str]:
        for number, line in enumerate(read_lines(path, encoding), 1):
            if line.strip():
                numbers.append(number)
                yield line.rstrip("\r\n")

    records = TextsOnDisk(str(path), lines())
    return Table(str(path), records, parse, "line", kept=range(len(numbers)), numbers=numbers)


def cache_folder() -> Path:
    """Return grouptune's folder in the cache of `datasets`."""
    return Path(datasets.config.HF_DATASETS_CACHE) / "grouptune"


class TextsOnDisk:
    """A read-only list of texts that is kept in a temporary file, so that a large table takes little memory."""

    def __init__(self, name: str, texts: Iterable[str]) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)  # the system's temporary folder may be in memory
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            self._ends = array("q", [file.write(b" ")])  # an empty file cannot be mapped
            for text in with_progress(texts, f"{name}: reading"):
                self._ends.append(self._ends[-1] + file.write(text.encode(errors="surrogatepass")))
            file.flush()
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __getitem__(self, index: int) -> str:
        return self._bytes[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")
