"""The base class of all settings, and the types of their values, such as ranges, paths and names of code."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, ValidationInfo, field_validator

LONGEST_WAIT = 1e6  # seconds
SMALLEST, LARGEST = 1e-30, 1e30  # bounds on any number but 0, so that it fits in fp32 with room to spare
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".txt")
# A name that ends in one of these is a file, even if it is missing. Any other dot may be part of a hub id.
FILE_SUFFIXES = (
    *DATA_SUFFIXES,
    *(".jinja", ".jinja2", ".j2", ".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".pq", ".pkl", ".pickle"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".db", ".sqlite", ".xml", ".yaml", ".yml", ".toml", ".md", ".tab"),
    *(".dat", ".pdf", ".docx", ".html"),
)
GYM_PREFIX = "reasoning-gym:"


def _path(value: str, info: ValidationInfo) -> str:
    folder = info.context["folder"] if info.context else Path()
    path = folder / os.path.expanduser(value)
    # The last part is not resolved, because a link's own suffix says what kind of file it is.
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))


def _path_or_hub_id(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    could_be_hub_id = (
        value.count("/") <= 1 and not value.startswith((".", "/", "~")) and not value.lower().endswith(FILE_SUFFIXES)
    )
    path = _path(value, info)
    return value if could_be_hub_id and not os.path.exists(path) else path


def _without_escapes(path: Any) -> Any:
    if isinstance(path, str) and re.search(r"[\t\n]", path):  # as in "data\train.csv"
        raise ValueError(f"the path {path!r:.80} holds a control character. Write / for \\, or use single quotes")
    return path


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'{name!r:.80} is not an encoding that Python knows, such as "cp1252" or "utf-16"') from None
    return name


def _template_text(text: str) -> str:
    if control := re.search(r"[\a\b\f\v][a-z]+", text):  # escapes in a TOML file are caught earlier, in its source
        raise ValueError(
            f"{control[0]!r:.40} starts with a control character. Keep a backslash with single quotes in TOML, "
            'or r"..." in Python'
        )
    return text


def is_address(value: Any) -> bool:
    """Return whether a value is the HTTP or WebSocket address of a server."""
    return isinstance(value, str) and value.startswith(("http://", "https://", "ws://", "wss://"))


def is_generated(source: Any) -> bool:
    """Return whether a data source generates its rows, as a function or a task of reasoning-gym does."""
    return callable(source) or (isinstance(source, str) and (".py:" in source or source.startswith(GYM_PREFIX)))


def _is_list_of_files(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str | Path) for item in value)


def _data_source(value: Any, info: ValidationInfo) -> Any:
    if _is_list_of_files(value):
        return [_path_or_hub_id(_without_escapes(str(item)), info) for item in value]
    return _code_source(value, info) if is_generated(value) else _path_or_hub_id(value, info)


def _code_source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and ".py:" in value and not is_address(value):
        file, _, function = value.rpartition(":")
        return f"{_path(file, info)}:{function}"
    return value


def callable_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, a partial function or a callable object."""
    inner = getattr(function, "func", function)  # a functools.partial has no name of its own
    return str(getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__)))


def _serialize_object(value: Any) -> Any:
    """Return the placeholder that a saved recipe shows for a function or for rows in memory. Names stay as they are."""
    if value is None or isinstance(value, str) or _is_list_of_files(value):
        return value
    return f"<function {callable_name(value)}>" if callable(value) else "<rows in memory>"


def _name_or_model(value: Any) -> Any:
    if value is not None and not (isinstance(value, str) and value) and not hasattr(value, "config"):
        raise ValueError(f"give a model's name or folder, not {value!r:.80}")
    return value


def _serialize_model(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else f"<model {value.config.name_or_path}>"


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0, lt=2**63)]  # a limit or an interval, for which a huge number means "never"
Size = Annotated[int, Field(gt=0, le=1_000_000)]  # of something that is held in memory whole, such as a step's rows
Multiple = Annotated[int, Field(gt=0, le=65_536)]  # a size for each row or layer, such as a LoRA rank
Steps = Annotated[int, Field(gt=0, le=10**10)]
Epochs = Annotated[float, Field(ge=1e-6, le=1e6)]
Rate = Annotated[float, Field(ge=0, le=1000)]  # AdamW moves each weight by about this much in a step
Weight = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Seconds = Annotated[float, Field(gt=0, le=LONGEST_WAIT)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Pair = Annotated[tuple[Positive, Positive], Field(strict=False)]  # TOML has lists only
Tag = Annotated[str, Field(pattern=r"^[\w-]+$")]
Schedule = Literal[
    "constant",
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]
TemplateText = Annotated[Text, AfterValidator(_template_text)]
LocalPath = Annotated[Text, AfterValidator(_without_escapes), AfterValidator(_path)]
Encoding = Annotated[Text, AfterValidator(_text_encoding)]
MessageText = Annotated[str, AfterValidator(_template_text)]
Location = Annotated[Text, AfterValidator(_path_or_hub_id)]
DataSource = Annotated[
    Any, AfterValidator(_without_escapes), AfterValidator(_data_source), PlainSerializer(_serialize_object)
]
SecondModel = Annotated[
    Any, AfterValidator(_name_or_model), AfterValidator(_path_or_hub_id), PlainSerializer(_serialize_model)
]
Code = Annotated[Text | Callable[..., Any], AfterValidator(_code_source), PlainSerializer(_serialize_object)]


class Section(BaseModel):
    """One table of a recipe. It is immutable, converts no types, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def changed(self, **values: Any) -> Self:
        """Return a copy with some values replaced. The new values are not checked."""
        return self.model_copy(update=values)

    @field_validator("*")
    @classmethod
    def _check_magnitude(cls, value: Any) -> Any:
        """Refuse a number that fp32 would turn into 0 or infinity, under any key and whatever its own range."""
        for number in value if isinstance(value, tuple) else (value,):
            if isinstance(number, int | float) and number and not SMALLEST <= abs(number) <= LARGEST:
                size = "large" if abs(number) > LARGEST else "small"
                raise ValueError(f"the number is too {size}: other than 0, it must be from {SMALLEST} to {LARGEST}")
        return value
