"""Formats the results of `grouptune check` for a terminal."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import fmean

from grouptune.core.samples import SavedAnswer, SavedGroup, prompt_text, shortened
from grouptune.core.state import Metrics
from grouptune.core.tasks import SOLE_TASK
from grouptune.doctor.preflight import count_ties, scores_by_reward
from grouptune.recipe.settings import Recipe
from grouptune.report.terminal import describe_answer, printable, quoted
from grouptune.report.wording import describe_finding
from grouptune.training.checking.dry_run import CLOSE, OPEN, CheckResult

SHOWN_ANSWERS = 4
STARTING_VALUES = {
    "loss": "Loss at the start: {:.3f}",
    "logps/chosen": "Log-prob of a preferred answer: {:.1f}",
    "logps/rejected": "Log-prob of a rejected answer: {:.1f}",
    "teacher_agreement": "The student's likeliest token is the teacher's at {:.0%} of the positions",
    "completions/clipped_ratio": "Cut off: {:.0%} of the answers",
}


def describe_check(result: CheckResult, recipe: Recipe) -> str:
    """Return the whole report of a dry run: an example row, answers, statistics, the estimate and the findings."""
    tasks, recipes = result.tasks or {SOLE_TASK: result}, recipe.by_task
    trials = [part for name, own in tasks.items() for part in _trial(name, own, recipes[name])]
    verdict = "No other problem found." if any(own.dropped_fields for own in tasks.values()) else "No problem found."
    findings = list(map(describe_finding, result.findings)) or [verdict]
    return printable("\n\n".join([*trials, _estimate(result), *findings]))


def _trial(task: str, result: CheckResult, recipe: Recipe) -> list[str]:
    """Return the paragraphs about one task: an example row, and its answers or its starting values."""
    opening = [f"== Task {task} =="] * bool(task) + [_example(result, recipe)]
    if result.samples:
        return [*opening, _best_and_worst(result.samples), _sample_statistics(result.samples, result.metrics)]
    known = [line.format(result.metrics[name]) for name, line in STARTING_VALUES.items() if name in result.metrics]
    return [*opening, "\n".join(known)]


def describe_scored_answers(answers: Mapping[str, SavedAnswer]) -> str:
    """Return each of the user's own answers with its rewards, and then a summary of each reward."""
    shown = [f"{place}\n{describe_answer(answer)}" for place, answer in answers.items()]
    return printable("\n".join([*shown, "", *_reward_lines([SavedGroup(0, "", list(answers.values()))])]))


def _example(result: CheckResult, recipe: Recipe) -> str:
    heading = f"A row, as the model reads it, with the trained tokens in {OPEN} {CLOSE}:"
    if recipe.method_spec.head == "score":
        heading = "A row, as the model reads it. Each text is scored at its last token:"
    between = "and apart, because the chat template rewrites the earlier turns:"
    if recipe.method_spec.rows == "rankings":
        between = "which is preferred to:"
    lines = [heading, f"\n{between}\n".join(map(quoted, result.example))]
    if result.spelt_out:
        lines.append(f"Spelt out in ordinary tokens where the data or an answer has them: {' '.join(result.spelt_out)}")
    if result.unread_columns:
        has_readers = recipe.rewards or recipe.environment or recipe.agent
        readers = " (rewards, environments and agents can read them)" if has_readers else ""
        lines.append(f"Columns that do not reach the model{readers}: {', '.join(map(repr, result.unread_columns))}")
    return "\n".join([*lines, *result.dropped_fields])


def _best_and_worst(groups: Sequence[SavedGroup]) -> str:
    """Show the group whose rewards differ most or, if all tie, the one with the most distinct answers."""
    group = max(groups, key=lambda own: (_contrast(own), len({answer.transcript for answer in own.answers})))
    distinct = list({(answer.transcript, str(answer.reward)): answer for answer in group.answers}.values())
    distinct = [answer for answer in distinct if not math.isnan(answer.reward)] or distinct
    distinct.sort(key=lambda answer: -answer.reward)
    half = SHOWN_ANSWERS // 2
    shown = distinct if len(distinct) <= SHOWN_ANSWERS else distinct[:half] + distinct[-half:]
    heading = (
        "Its best and worst answers:" if _contrast(group) else "Its answers, which tie as those of every prompt do:"
    )
    prompt = quoted(shortened(prompt_text(group.prompt)))
    return "\n".join(["A prompt:", prompt, heading, *map(describe_answer, shown)])


def _contrast(group: SavedGroup) -> float:
    rewards = [answer.reward for answer in group.answers if not math.isnan(answer.reward)]
    return max(rewards, default=0) - min(rewards, default=0)


def _sample_statistics(groups: Sequence[SavedGroup], metrics: Metrics) -> str:
    lines = [
        *_reward_lines(groups),
        f"Ties: {count_ties(groups)} of {len(groups)} groups",
        f"Cut off: {metrics['completions/clipped_ratio']:.0%} of the answers. "
        f"Mean length: {metrics['completions/mean_length']:.1f} tokens",
    ]
    if "turns/mean" in metrics:
        stops = [
            f"{key.removeprefix('stops/')} {part:.0%}" for key, part in metrics.items() if "stops/" in key and part
        ]
        lines.append(f"Turns: {metrics['turns/mean']:.1f} on average. Ended by: {', '.join(stops)}")
    if "tools/call_frequency" in metrics:
        calls, failures = metrics["tools/call_frequency"], metrics["tools/failure_frequency"]
        lines.append(f"Tool calls: {calls:.2f} an episode, {failures:.0%} failed")
    kl = f"{abs(metrics['kl']):.4f}" if "kl" in metrics else "not used, because objective.beta is 0"
    return "\n".join([*lines, f"KL at the start: {kl}"])


def _reward_lines(groups: Sequence[SavedGroup]) -> list[str]:
    answers = sum(len(group.answers) for group in groups)
    return [
        f"Reward {name}: fired on {sum(map(bool, scores)):,} of {answers:,} answers, "
        f"mean {fmean(scores or [math.nan]):.3g}"
        + (f", {answers - len(scores):,} unscored" if len(scores) < answers else "")
        for name, scores in scores_by_reward(groups).items()
    ]


def _estimate(result: CheckResult) -> str:
    cost = result.estimate
    parts = f"{cost.steps:,} steps of {cost.step_seconds:.1f} s"
    if cost.later_step_seconds != cost.first_step_seconds:
        parts += f" ({cost.first_step_seconds:.1f} s at first, {cost.later_step_seconds:.1f} s with surer answers)"
    if cost.evaluations:
        parts += f" and {cost.evaluations} evaluations of {cost.evaluation_seconds:.0f} s"
    memory = f"Memory: about {cost.memory / 1e9:.1f} GB ({cost.device})"
    disk = f"Disk: about {cost.disk.kept_bytes / 1e9:.1f} GB"
    if cost.disk.most > cost.disk.kept:
        disk += f", and {cost.disk.peak_bytes / 1e9:.1f} GB while a checkpoint is written"
    return f"Time: about {timedelta(seconds=round(cost.seconds))}, for {parts}\n{memory}\n{disk}"
