"""What a training method declares about itself. Recipes are checked against this without importing torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from grouptune.core.fields import Section
from grouptune.rollouts.settings import SamplingSettings

Rows = Literal["prompts", "answers", "rankings", "labels"]


def keys_of(table: str, settings: type[Section]) -> set[str]:
    """Return every key of a settings class as a recipe writes it, such as "sampling.top_k"."""
    return {f"{table}.{key}" for key in settings.model_fields}


SAMPLING_KEYS = keys_of("sampling", SamplingSettings) | {"rewards"}
SUPERVISED_RATES = (5e-5, 5e-4)  # from benchmarks/learning_rates.py, as are the rates of `MethodSpec`
REFERENCE_SYNC_KEYS = {"objective.reference_sync_every", "objective.reference_sync_share"}
ROW_KEYS: dict[Rows, set[str]] = {
    "prompts": SAMPLING_KEYS | {"data.cut_prompts"},
    "answers": {"data.completion", "data.text_column", "data.train_on"},
    "rankings": set(),
    "labels": {"data.completion"},
}


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """Declares a training method: its name, its class, the rows and keys that it reads, and the model it needs.

    Code outside the method's folder reads this declaration, and never compares the method's name.
    """

    name: str  # the value of `method` in a recipe
    implementation: str  # "module:Class". The class is made with a `Setup` and the method's table
    rows: Rows  # prompts to answer, given answers, ranked answers, or answers that are labelled good or bad
    table: str  # the recipe's table of the method's own keys. A new name adds that table to recipes
    settings: type[Section]  # that table's class
    keys: Collection[str] | None = None  # what it reads beside its rows' keys. None means its whole table
    when: Mapping[str, object] = field(default_factory=dict)  # values in its table that select this variant
    required: Collection[str] = ()  # keys that a recipe must set
    tolerated: Collection[str] = ()  # tables and keys that it does not read, but only warns of
    needs_rewards: bool = False  # it learns from rewards, and does not only measure with them
    head: Literal["language", "score"] = "language"  # "score" trains a classifier with one output
    second_model: str | None = None  # the key that may name a frozen model, such as "distillation.teacher"
    learning_rates: tuple[float, float] = (1e-5, 1e-4)  # the defaults for all weights and for an adapter

    @property
    def samples(self) -> bool:
        """Whether the method trains on answers that the model writes."""
        return self.rows == "prompts"

    @property
    def keys_read(self) -> set[str]:
        """The recipe keys that this method reads, leaving out those that every method reads."""
        return ROW_KEYS[self.rows] | (keys_of(self.table, self.settings) if self.keys is None else set(self.keys))

    def __str__(self) -> str:
        return self.name + "".join(f" with {self.table}.{key} = {value!r}" for key, value in self.when.items())
