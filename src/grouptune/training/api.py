"""Defines the public functions that train, check and use a recipe, which the command line also calls."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from grouptune.core.samples import SavedAnswer
from grouptune.recipe.loading import RecipeSource
from grouptune.report.paired_views import as_dict
from grouptune.training.checking.dry_run import CheckResult, check_recipe
from grouptune.training.checking.written_answers import score_answers
from grouptune.training.inference.comparison import compare_models
from grouptune.training.inference.evaluation import evaluate_model
from grouptune.training.inference.generation import Answerer, Rows
from grouptune.training.inference.predictions import Record
from grouptune.training.recipe_run import Result as Result
from grouptune.training.recipe_run import run_recipe
from grouptune.training.recipes import open_recipe


def train(recipe: RecipeSource, *overrides: str) -> Result:
    """Train a recipe, given as a TOML file, a dict or a run's folder, to its end. A run that was stopped resumes."""
    return run_recipe(open_recipe(recipe, overrides))


def evaluate(
    recipe: RecipeSource, *overrides: str, predictions: str | os.PathLike[str] | None = None
) -> dict[str, float]:
    """Score the held-out rows of a recipe, a run folder or a checkpoint. The metrics have their names in the log.

    The model is the run's newest, or `model.name` if that is overridden. If a recipe has no run, it is `model.name`
    too, with a warning and the entry "is_starting_model". The answers are saved in the run's folder, or in the .jsonl
    or .csv file `predictions`.
    """
    return evaluate_model(recipe, overrides, None if predictions is None else Path(predictions))


def compare(
    a: RecipeSource,
    b: RecipeSource | None = None,
    *overrides: str,
    by: str | Sequence[str] = (),
    recipe: RecipeSource | None = None,
    html: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Score two runs, checkpoints or models on the same held-out rows, and return `b` minus `a` with its interval.

    Without `b`, a run is compared with the model that it started from. `by` names columns to split the rows by. The
    rows and rewards are those of `recipe`, or else of the last run. A page is saved as `html` or in that run's folder.
    """
    sources, columns = [a] if b is None else [a, b], [by] if isinstance(by, str) else by
    return as_dict(compare_models(sources, recipe, overrides, columns, None if html is None else Path(html)))


def generate(run: RecipeSource, rows: Rows, *overrides: str) -> list[Record]:
    """Answer rows with a run's newest model and its prompt template, and return each row with its "prediction".

    `run` may also be a recipe, a checkpoint or any model's folder. `rows` is a file, or a list of rows, texts or chats.
    """
    return list(Answerer(run, overrides).answer_all(rows))


@overload
def check(recipe: RecipeSource, *overrides: str) -> CheckResult: ...


@overload
def check(recipe: RecipeSource, *overrides: str, answers: str | os.PathLike[str]) -> dict[str, SavedAnswer]: ...


def check(
    recipe: RecipeSource, *overrides: str, answers: str | os.PathLike[str] | None = None
) -> CheckResult | dict[str, SavedAnswer]:
    """Try a recipe without training it, and return the findings, sampled answers, metrics and estimated cost.

    With a file of `answers`, load no weights, and return each answer with its rewards under its file and line.
    """
    settings = open_recipe(recipe, overrides)
    return check_recipe(settings) if answers is None else score_answers(settings, Path(answers))
