"""Scores two models on the same held-out rows with the same random draws, one model after the other."""

import gc
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from grouptune.core.episodes import label_text
from grouptune.core.errors import InputError, suggestion
from grouptune.core.samples import RowScores, SavedGroup, shortened
from grouptune.core.state import TrainerState
from grouptune.core.tasks import TaskRow
from grouptune.data.layouts.examples import Examples
from grouptune.methods.protocol import Evaluation
from grouptune.recipe.loading import RecipeSource
from grouptune.report.page import check_report_path
from grouptune.report.paired import MAIN_METRICS, Comparison, PairedRow
from grouptune.report.paired_views import MAX_ROWS_SHOWN, write_comparison
from grouptune.rollouts.previews import thumbnail
from grouptune.runs.record import named_run
from grouptune.training.context import on_workers
from grouptune.training.inference.evaluation import result_file
from grouptune.training.inference.model_pairs import ModelPair, find_pair
from grouptune.training.inference.predictions import cell_text
from grouptune.training.inference.saved_model import SavedModel
from grouptune.training.job import Job

log = logging.getLogger(__name__)

NO_VALUE = "(none)"

HeldOut = dict[str, Examples]  # by task


def compare_models(
    sources: Sequence[RecipeSource],
    recipe: RecipeSource | None,
    overrides: Sequence[str],
    by: Sequence[str],
    file: Path | None,
) -> Comparison:
    """Compare two models, or a run with its starting model. The page goes to `file` or into the run's folder."""
    pair = find_pair(sources, recipe, overrides)
    if file:
        check_report_path(file)
    with on_workers(pair.models[1].recipe) as workers:
        # Both jobs come first, so that bad input is refused before any weights are loaded.
        names = [model.name for model in pair.models]
        jobs = [Job(own.recipe, own.info(), for_training=False, workers=workers, rivals=names) for own in pair.models]
        held_out = _same_rows(*jobs)
        labels = _labels(held_out, by)
        evaluations = [_evaluate(model, job) for model, job in zip(pair.models, jobs, strict=True)]
        comparison = _comparison(pair, jobs, evaluations, held_out, labels)
        workers.on_rank_zero(lambda: _save(comparison, pair, held_out, file))
    return comparison


def _same_rows(first: Job, second: Job) -> HeldOut:
    sides = [{name: t.held_out for name, t in job.method.setup.tasks.items() if t.held_out} for job in (first, second)]
    if len({tuple((name, own.table.digest()) for name, own in side.items()) for side in sides}) > 1:
        raise InputError("the two runs' prompts leave different rows to score. Override data.prompt to give both one")
    return sides[1]


def _labels(held_out: HeldOut, columns: Sequence[str]) -> dict[TaskRow, dict[str, str]]:
    """Return each row's value in the given columns. A mixture is always split by task, so that needs no column."""
    known = [column for own in held_out.values() for column in own.table.columns]
    columns = [column for column in columns if column in known or column != "task" or not any(held_out)]
    if unknown := [column for column in columns if column not in known]:
        hint = suggestion(unknown[0], known) if known else "The environment's episodes have no columns."
        raise InputError(f"the held-out rows have no column {unknown[0]!r} to group by. {hint}")
    return {
        TaskRow(task, index): {name: _label(own.table[index].get(name)) for name in columns}
        for task, own in held_out.items()
        for index in range(len(own.table))
    }


def _label(cell: object) -> str:
    text = label_text(cell) if isinstance(cell, str | int | float) else cell_text(cell)
    return NO_VALUE if cell is None or not text else text


def _evaluate(model: SavedModel, job: Job) -> Evaluation:
    log.info(f"Evaluating {model.name}")
    engine = model.engine(job)
    evaluation, runtime = job.method.evaluate(engine, TrainerState()), engine.backend.runtime
    del engine
    gc.collect()  # the next model must find the memory free
    runtime.release_memory()
    return evaluation


def _comparison(
    pair: ModelPair,
    jobs: Sequence[Job],
    evaluations: Sequence[Evaluation],
    held_out: HeldOut,
    labels: dict[TaskRow, dict[str, str]],
) -> Comparison:
    answers = [{TaskRow(group.task, group.row): group for group in own.samples} for own in evaluations]
    notes, rows = list(pair.notes), []
    is_per_row = jobs[0].codec.tokenizer.get_vocab() != jobs[1].codec.tokenizer.get_vocab()
    if is_per_row and any(own.row_scores for own in evaluations):
        notes.append("The models have different tokenizers, so the loss is summed over each row's tokens.")
    for key, own_labels in labels.items():
        first, second = (
            _answer_scores(groups.get(key)) | _loss_scores(own.row_scores.get(key, {}), is_per_row, model.is_reference)
            for model, own, groups in zip(pair.models, evaluations, answers, strict=True)
        )
        place = os.path.basename(held_out[key.task].table.place(key.row))
        groups = tuple(own[key] for own in answers if key in own)
        rows.append(PairedRow(key.task, key.row, place, own_labels, (first, second), groups))
    shares = {name: task.share for name, task in jobs[1].method.setup.tasks.items()}
    comparison = Comparison(pair.labels, rows, shares, notes)
    if not any(own.metric in MAIN_METRICS for own in comparison.overall):
        raise InputError("no held-out row has a score from both models. `grouptune eval` shows each one's answers")
    return comparison


def _answer_scores(group: SavedGroup | None) -> RowScores:
    if not group:
        return {}
    values = {"reward": [answer.reward for answer in group.answers]} if group.answers[0].rewards else {}
    if len(names := group.answers[0].rewards) > 1:
        values |= {f"rewards/{name}/mean": [answer.rewards[name] for answer in group.answers] for name in names}
    values["completions/mean_length"] = [answer.length for answer in group.answers]
    scored = {name: [value for value in own if not math.isnan(value)] for name, own in values.items()}
    return {name: (math.fsum(own), len(own)) for name, own in scored.items()}


def _loss_scores(scores: RowScores, is_per_row: bool, is_reference: bool) -> RowScores:
    # A model that is its own reference ties in every pair, which the log counts as wrong. It is no worse than a guess.
    if is_reference:
        scores = scores | dict.fromkeys(scores.keys() & {"rewards/accuracies"}, (0.5, 1))
    if is_per_row and scores:
        return {"loss_per_row": (scores["loss"][0], 1)} | {name: own for name, own in scores.items() if name != "loss"}
    return scores


def _save(comparison: Comparison, pair: ModelPair, held_out: HeldOut, file: Path | None) -> None:
    if not file and not named_run(pair.folder):  # a file in output_dir would keep a run from starting there
        log.info("There is no run folder to keep the page in. --html FILE saves it.")
        return
    names = ("-".join(Path(model.name).parts[-2:])[-80:] for model in pair.models)
    file = file or result_file(pair.folder, "-vs-".join(names), ".html")
    changed = [[_filled_in(row, held_out[row.task]) for row in own] for own in comparison.most_changed(MAX_ROWS_SHOWN)]
    try:
        write_comparison(comparison, changed, file)
        log.info(f"The rows that changed most are in {file}")
    except InputError as error:  # the scores are still worth having
        log.warning(f"{error}. Name another place: --html")


def _filled_in(row: PairedRow, examples: Examples) -> PairedRow:
    """Add what the page shows of a row: its cells if there are no answers, and pictures that its answers dropped."""
    if not row.groups:
        cells = examples.table[row.index].items()
        return replace(row, cells={str(name): shortened(cell_text(cell)) for name, cell in cells if cell is not None})
    if not examples.has_images or row.groups[-1].images or row.groups[-1].answers[0].messages:
        return row
    images = [thumbnail(image) for image in examples.prompt(row.index).images]
    return replace(row, groups=tuple(replace(group, images=images) for group in row.groups))
