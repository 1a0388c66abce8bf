"""`grouptune check`: a dry run that shows a recipe's samples, findings, time and memory before any training."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import product
from pathlib import Path

import torch

from grouptune.core.episodes import Answer, Episode, Stop
from grouptune.core.errors import InputError
from grouptune.core.samples import SavedAnswer, SavedGroup
from grouptune.core.state import Metrics, TrainerState, merge_rows
from grouptune.data.layouts.examples import IMAGE_COLUMNS, Examples, require_text
from grouptune.data.sources.files import load_table
from grouptune.data.sources.loading import load_source
from grouptune.doctor.preflight import count_ties, preflight, tally
from grouptune.doctor.readers.recipe_facts import recipe_facts
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.engine.startup.starting import starting_learner
from grouptune.methods.grpo.advantages import weighted_total
from grouptune.recipe.settings import Recipe
from grouptune.report.terminal import describe_answer, printable
from grouptune.report.wording import describe_finding
from grouptune.rewards.builtin.boxes import BoxReward
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner
from grouptune.training.input_view import describe_input
from grouptune.training.job import Job, make_codec, model_info
from grouptune.training.run_context import running
from grouptune.training.trial import Trial, run_trial

log = logging.getLogger(__name__)

SHOWN_ANSWERS = 4
STARTING_VALUES = {
    "loss": "Loss at the start: {:.3f}",
    "logps/chosen": "Log-prob of a preferred answer: {:.1f}",
    "logps/rejected": "Log-prob of a rejected answer: {:.1f}",
    "teacher_agreement": "The student's likeliest token is the teacher's at {:.0%} of the positions",
    "completions/clipped_ratio": "Cut off: {:.0%} of the answers",
}


@running()
def check_recipe(recipe: Recipe) -> str:
    job = Job(recipe, model_info(recipe))
    trial = run_trial(job, starting_learner(job))
    if not recipe.uses_rewards:  # a student's samples are not judged by their rewards
        trial = replace(trial, groups=())
    state = {"log_history": trial.log_history}
    findings = preflight(
        RunLog.from_state(state, "the trial", "recipe", recipe_facts(recipe.model_dump())), trial.groups
    )
    verdict = ["No other problem found." if job.left_out else "No problem found."]
    parts = [describe_input(job, trial.example), *_answers(trial), _statistics(trial), _estimate(trial)]
    return printable("\n\n".join([*parts, *(map(describe_finding, findings) if findings else verdict)]))


@running()
def score_answers(recipe: Recipe, file: Path) -> str:
    """Score the answers in `file` with the recipe's rewards, and return a report. No weights are loaded."""
    if not recipe.rewards or recipe.environment:
        raise InputError("--answers needs a recipe with rewards, and without an environment")
    data, codec = recipe.data, make_codec(recipe, model_info(recipe))
    train = load_source(recipe, "train")
    column = "text" if file.suffix.lower() == ".txt" else "completion"
    wanted = [*train.wanted, column]
    written = load_table(str(file.absolute()), delimiter=data.delimiter, encoding=data.encoding, wanted=wanted)
    written.require(column, "--answers")
    if borrowed := [name for name in train.columns if name not in written.columns or name == column]:
        log.info(f"{', '.join(borrowed)}: taken from {train.place(0)}")
    rows = [{**row, **{name: train[0].get(name) for name in borrowed}} for row in written]
    borrows_image = {recipe.images.column, *IMAGE_COLUMNS} & set(borrowed)
    table = replace(written.with_rows(rows), folder=(train if borrows_image else written).folder)
    examples, answers = Examples(table, data, codec, recipe.images), []
    for index, row in enumerate(written):
        text = row.get(column) and require_text(row[column], f"{table.place(index)}: {column!r}")
        prompt = examples.prompt(index)
        ids = (*codec.tokenizer.encode(text or "", add_special_tokens=False), *sorted(codec.stop_ids)[:1])
        chosen = tuple(range(len(prompt.tokens), len(prompt.tokens) + len(ids)))
        answers.append(Answer(prompt, Episode(prompt.tokens + ids, chosen, Stop.TOKEN), text or ""))

    rewards = build_rewards(recipe.rewards, [train, table], table.columns, recipe.sampling.max_tokens)
    for reward, answer in product(rewards.values(), answers):
        if isinstance(reward, BoxReward):
            reward.check(answer.prompt)
    scores = RewardRunner(rewards).score(answers, TrainerState())
    totals = weighted_total(
        scores.usable, torch.tensor([reward.weight for reward in recipe.rewards], dtype=torch.float64)
    )
    saved = [
        SavedAnswer(
            answer.text,
            len(answer.episode.loss_positions),
            Stop.TOKEN,
            total,
            dict(zip(rewards, values, strict=True)),
            {},
        )
        for answer, total, values in zip(answers, totals.tolist(), scores.values.tolist(), strict=True)
    ]
    shown = [f"{table.place(index)}\n{describe_answer(answer)}" for index, answer in enumerate(saved)]
    return printable("\n".join([*shown, "", *_reward_lines([SavedGroup(0, "", saved)])]))


def _answers(trial: Trial) -> list[str]:
    if not trial.groups:
        return []
    distinct = list({answer.transcript: answer for answer in trial.groups[0].answers}.values())
    distinct.sort(key=lambda answer: math.inf if math.isnan(answer.reward) else -answer.reward)
    half = SHOWN_ANSWERS // 2
    shown = distinct if len(distinct) <= SHOWN_ANSWERS else distinct[:half] + distinct[-half:]
    return ["\n".join(["The best and worst answers to a prompt:", *map(describe_answer, shown)])]


def _statistics(trial: Trial) -> str:
    row = merge_rows(trial.log_history)
    if not trial.groups:
        return "\n".join(line.format(row[name]) for name, line in STARTING_VALUES.items() if name in row)
    return "\n".join(
        [
            *_reward_lines(trial.groups),
            f"Ties: {count_ties(trial.groups)} of {len(trial.groups)} groups",
            f"Cut off: {row['completions/clipped_ratio']:.0%} of the answers. "
            f"Mean length: {row['completions/mean_length']:.1f} tokens",
            *(_conversation_lines(row) if "turns/mean" in row else ()),
            "KL at the start: " + (f"{abs(row['kl']):.4f}" if "kl" in row else "not used, because objective.beta is 0"),
        ]
    )


def _conversation_lines(row: Metrics) -> list[str]:
    stops = [f"{key.removeprefix('stops/')} {share:.0%}" for key, share in row.items() if "stops/" in key and share]
    lines = [f"Turns: {row['turns/mean']:.1f} on average. Ended by: {', '.join(stops)}"]
    if "tools/call_frequency" in row:
        lines += [
            f"Tool calls: {row['tools/call_frequency']:.2f} an episode, {row['tools/failure_frequency']:.0%} failed"
        ]
    return lines


def _reward_lines(groups: Sequence[SavedGroup]) -> list[str]:
    return [
        f"Reward {reward.name}: fired on {reward.fired:,} of {reward.answers:,} answers, mean {reward.mean:.3g}"
        + (f", {unscored:,} unscored" if (unscored := reward.answers - len(reward.scored)) else "")
        for reward in tally(groups)
    ]


def _estimate(trial: Trial) -> str:
    seconds = (trial.step_seconds + trial.later_step_seconds) / 2
    total = trial.steps * seconds + trial.evaluations * trial.evaluation_seconds
    parts = f"{trial.steps:,} steps of {seconds:.1f} s"
    if trial.groups:
        parts += f" ({trial.step_seconds:.1f} s at first, {trial.later_step_seconds:.1f} s with surer answers)"
    if trial.evaluations:
        parts += f" and {trial.evaluations} evaluations of {trial.evaluation_seconds:.0f} s"
    memory = f"Memory: about {trial.memory / 1e9:.1f} GB ({trial.device})"
    return f"Time: about {timedelta(seconds=round(total))}, for {parts}\n{memory}"
