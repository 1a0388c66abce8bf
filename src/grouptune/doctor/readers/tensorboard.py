"""Read the scalars in TensorBoard's event files."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from grouptune.core.errors import InputError
from grouptune.doctor.readers.rows import (
    Row,
    Runs,
    is_training,
    state_of,
    with_verl_names_replaced,
    without_tracker_prefix,
)

FILES = "*tfevents*"
MAX_DEPTH = 4  # of the folders that are searched, as in SWEEP/RUN/runs/DATE
HEADER, CHECKSUM = struct.Struct("<Q4x"), 4  # a record is its length, a checksum, an event and another checksum
MAX_EVENT = 2**31  # protobuf's limit
FLOAT_TYPES = (1, 2)  # DT_FLOAT and DT_DOUBLE
TRAINER_FOLDER = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")  # the Trainer makes one each time that it starts


def is_event_file(start: bytes) -> bool:
    """Return whether a file that starts with these bytes holds events. The first one names the format."""
    return b"brain.Event:" in start[HEADER.size : 64]


def _find(folder: Path) -> list[Path]:
    """Return the event files in a folder and below it, the oldest first: their names hold the time."""
    files = (file for depth in range(MAX_DEPTH + 1) for file in folder.glob("*/" * depth + FILES))
    return sorted((file for file in files if file.is_file() and file.name[0] != "."), key=lambda file: file.name)


def parse_folder(folder: Path) -> Runs:
    """Return a run for each folder with event files. A folder of the Trainer's that resumes another one joins it."""
    by_folder: dict[Path, list[Row]] = defaultdict(list)
    for file in _find(folder):
        with file.open("rb") as stream:
            by_folder[file.parent] += _rows(stream)
    runs: dict[Path, list[Row]] = {}
    latest: dict[Path, list[Row]] = {}  # the Trainer's latest run in each parent folder
    for own, rows in by_folder.items():
        earlier = latest.get(own.parent) if TRAINER_FOLDER.fullmatch(own.name) else None
        if earlier and _continues(rows, earlier):
            earlier += rows
        elif rows:
            runs[own] = latest[own.parent] = rows
    return {own.relative_to(folder).as_posix(): state_of(rows) for own, rows in sorted(runs.items())}


def parse(stream: IO[bytes]) -> Runs:
    """Return the run in one event file."""
    return {"": state_of(_rows(stream))}


def _continues(rows: list[Row], earlier: list[Row]) -> bool:
    """Return whether rows only evaluate an earlier run, or train on from a step that no new run would log first."""
    steps, before = ([row["step"] for row in own if is_training(row)] for own in (rows, earlier))
    return bool(before) and (not steps or (steps[0] > before[0] and steps[1:2] != [2 * steps[0]]))


def _rows(stream: IO[bytes]) -> list[Row]:
    rows: list[Row] = []
    for step, name, value in _scalars(stream):
        if not rows or rows[-1]["step"] != step:
            rows.append({"step": step})
        if (name := without_tracker_prefix(name)) != "step":
            rows[-1][name] = value
    return [with_verl_names_replaced(row) for row in rows]


def _scalars(stream: IO[bytes]) -> Iterator[tuple[int, str, float]]:
    # TensorBoard's own loader imports TensorFlow if it can, and otherwise works out each checksum in Python.
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("holds TensorBoard's events. To read them: pip install 'grouptune[tensorboard]'") from None
    while len(header := stream.read(HEADER.size)) == HEADER.size:
        (length,) = HEADER.unpack(header)
        try:
            if length > MAX_EVENT:
                raise DecodeError
            if len(record := stream.read(length + CHECKSUM)) < length + CHECKSUM:
                return  # the run is still writing, or was killed
            event = Event.FromString(record[:length])
        except DecodeError:
            raise InputError(f"holds events that are damaged before byte {stream.tell():,}") from None
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield event.step, value.tag, value.simple_value
            elif value.tensor.dtype in FLOAT_TYPES and not value.tensor.tensor_shape.dim:
                yield event.step, value.tag, float(make_ndarray(value.tensor))
