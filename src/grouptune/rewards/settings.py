"""The settings in one [[rewards]] table of a recipe."""

import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, ValidatorFunctionWrapHandler, field_validator

from grouptune.core.fields import LONGEST_WAIT, Code, LocalPath, Location, NonNegative, Positive, Section, Tag, Text

OnFailure = Literal["worst", "unscored"] | float

MAX_OUTAGE = 15.0  # seconds

# The column that each built-in reward reads by default.
GOLD_COLUMNS = {"label": "label", "math": "answer", "match": "answer", "tests": "tests"}
SECRET_OPTION = re.compile(r"(api.?key|secret|password|authorization|(access|api|auth|bearer|hf).?token)$", re.I)

# pydantic's models have a deprecated method of this name.
warnings.filterwarnings("ignore", 'Field name "schema" in "RewardSettings" shadows')


def _without_secrets(options: Mapping[str, Any]) -> Mapping[str, Any]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            _without_secrets(value)
        elif isinstance(value, str) and SECRET_OPTION.search(str(name)):
            raise ValueError(f"{name!r} would be saved with the run. Keep a secret in an environment variable")
    return options


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):  # it may be the key, and so is not shown
        raise ValueError('give the name of the variable that holds the key, in capitals, such as "OPENAI_API_KEY"')
    return name


class RewardSettings(Section):
    """One reward of a recipe. Most keys belong to only some of the built-in rewards, and others refuse them."""

    use: Code
    """The reward: `format`, `label`, `match`, `math`, `json`, `tests`, `judge`, `model`, `length`, `iou`, `detection`,
    `reasoning-gym`, or a function of your own as `"file.py:function"`."""
    name: Text | None = None
    """The reward's name in the log, if it is not to be that of `use`."""
    weight: float = 1.0
    """What this reward is multiplied by in an answer's total."""
    on_failure: OnFailure = "worst"
    """What an answer scores if the reward fails on it. `"worst"` is the batch's worst score and no better than 0, a
    number is that score, and `"unscored"` leaves the answer out of its group and of the means."""
    max_outage: NonNegative = MAX_OUTAGE
    """The seconds for which a run waits for a reward that fails on every answer, before it saves and stops."""
    column: Text | None = None
    """The column with the gold value. Without this key, `label` reads `label`, `math` and `match` read `answer`, and
    `tests` reads `tests`."""
    tag: Tag = "answer"
    """The tag whose block, such as `<answer>...</answer>`, holds the final answer if the text has one."""
    exact: bool = False
    """Give no partial credit. `label` then needs the label alone, and `json`, `tests` and `reasoning-gym` need a
    perfect score."""
    timeout: Positive = 5.0
    """The seconds that grading one answer, or one call of your function, may take. Without this key, `judge` allows
    60 and your own functions have no limit."""
    tags: Annotated[list[Tag], Field(min_length=1)] = ["think", "answer"]
    """For `format`: the tags of the blocks that the answer must consist of, in order."""
    free_tokens: Annotated[int, Field(ge=0)] = 0
    """For `length`: how many tokens an answer may have without any penalty."""
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5
    """For `detection`: the intersection over union from which a box matches a gold box."""
    count_cost: NonNegative = 0.5
    """For `detection`: the weight of the penalty for giving too many or too few boxes."""
    labels: bool | None = None
    """For `detection`: whether a box must also have the gold box's label. Without this key, it must if the rows' boxes
    have more than one label."""
    model: Location | None = None
    """For `model`: a reward model's name, folder or run. For `judge`: the model's name on the server."""
    fields: list[Text] = []
    """For `json`: the keys to compare, which are also columns unless `column` holds the gold object. For `judge`:
    further columns to show it."""
    schema: LocalPath | dict[str, Any] | None = None  # type: ignore[assignment]
    """For `json`: a JSON Schema that the answer must fit, as a table or the path of a file."""
    compare: Literal["exact", "words", "f1"] = "exact"
    """For `match`: whether to compare the exact text, its normalised words, or the F1 of those words."""
    pattern: Text | None = None
    """For `match`: a regular expression that the answer must contain, or that picks out the part to compare."""
    sandbox: bool = True
    """For `tests` and `reasoning-gym`: run the model's code without the network and your files. Turn it off only
    where the whole run is isolated already."""
    memory_mb: Annotated[int, Field(ge=64, le=2**30)] = 1024
    """For `tests`: the megabytes of address space that each process may use. Only Linux enforces it."""
    base_url: Text | None = None
    """For `judge`: the address of an OpenAI-compatible server, which usually ends in `/v1`."""
    api_key_env: Annotated[str, AfterValidator(_variable_name)] | None = None
    """For `judge`: the name of the environment variable that holds the API key. No other key is sent."""
    rubric: Text | None = None
    """For `judge`: what a good answer is, in your own words."""
    scale: Annotated[tuple[float, float], Field(strict=False)] = (0.0, 10.0)  # TOML has lists only
    """For `judge`: the worst and the best score that it is asked for. They become 0 and 1."""
    options: Annotated[dict[str, Any], AfterValidator(_without_secrets)] = {}
    """Further keyword arguments for your function, or further fields of a judge's requests. They are saved with the
    run, so a name such as `api_key` is refused."""
    per_answer: bool = False
    """Call your function once for each distinct answer, with lists of one. This suits a function that calls a
    service, and not one that compares answers."""
    concurrency: Annotated[int, Field(gt=0, le=1000)] | None = None
    """How many answers are graded at once. Without this key: 8 for `judge`, one for each core up to 8 for `tests`,
    and 1 for a function with `per_answer`."""
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    """How often a failed call is tried again. Without this key: 3 times for your function, and 5 for `judge`."""

    @field_validator("model", mode="wrap")
    @classmethod
    def _keep_a_servers_name(cls, name: Any, as_location: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """Keep the name of a judge's model, such as "accounts/me/models/mine", from being read as a path."""
        location = as_location(name)
        return name if info.data.get("use") == "judge" else location

    def time_limit(self, default: float = 5.0) -> float:
        """Return the `timeout` that the recipe sets, or else `default`."""
        return min(self.timeout, LONGEST_WAIT) if "timeout" in self.model_fields_set else default

    @property
    def gold_column(self) -> str | None:
        """Return the column from which this reward reads its gold value, or None if it reads none."""
        if self.use == "match" and self.pattern and self.compare == "exact":
            return self.column  # a pattern alone needs no gold
        return self.column or GOLD_COLUMNS.get(str(self.use))

    @property
    def field_columns(self) -> list[str]:
        """Return the columns that `fields` names. It names none if they are keys of a gold object in `column`."""
        return [] if self.use == "json" and self.column else self.fields
