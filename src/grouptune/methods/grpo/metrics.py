"""Statistics of answers and rewards, under TRL's names where it has one."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

from grouptune.core.episodes import Answer, Conversation, Stop
from grouptune.core.state import Metrics
from grouptune.rewards.scores import Scores
from grouptune.rollouts.environments.protocol import TOTAL_REWARD
from grouptune.rollouts.groups import Rollout

MAX_RECALL_LABELS = 100  # with more, the column holds answers and not classes


def answer_metrics(answers: Sequence[Answer]) -> Metrics:
    if not (episodes := [answer.episode for answer in answers]):
        return {}
    lengths = [len(episode.loss_positions) for episode in episodes]
    ended = [len(episode.loss_positions) for episode in episodes if not episode.is_truncated]
    metrics = {"completions/clipped_ratio": 1 - len(ended) / len(lengths)}
    for kind, values in (("length", lengths), ("terminated_length", ended or [0])):
        metrics |= {
            f"completions/mean_{kind}": fmean(values),
            f"completions/min_{kind}": min(values),
            f"completions/max_{kind}": max(values),
        }
    metrics["entropy"] = fmean(entropy for episode in episodes for entropy in episode.entropies)
    if len({answer.prompt.tokens for answer in answers}) > 1:
        texts = (tuple(a.episode.loss_tokens) if a.conversation else a.text.strip() for a in answers)
        metrics["frac_commonest_answer"] = max(Counter(texts).values()) / len(answers)
    return metrics


def conversation_metrics(answers: Sequence[Answer]) -> Metrics:
    stops = Counter(answer.episode.stop for answer in answers)
    metrics: Metrics = {f"stops/{stop}": stops[stop] / len(answers) for stop in Stop if stop is not Stop.DATA}
    metrics["environment/errors"] = sum(answer.has_failed for answer in answers)
    if not (whole := [answer.conversation for answer in answers if answer.conversation and not answer.has_failed]):
        return metrics
    metrics["turns/mean"], metrics["turns/max"] = fmean(c.turns for c in whole), max(c.turns for c in whole)
    for part in _parts(whole):
        values = [value for value in _part_values(answers, part) if not math.isnan(value)]
        metrics[f"rewards/{part}/mean"] = fmean(values)
        metrics[f"rewards/{part}/std"] = stdev(values) if len(values) > 1 else math.nan
    return metrics | _tool_metrics(whole)


def _tool_metrics(conversations: Sequence[Conversation]) -> Metrics:
    """Calls for each episode, and the share of them that fail: of all tools as in TRL, and of each one."""
    if not (tools := sorted({tool for conversation in conversations for tool in conversation.tools})):
        return {}
    uses = [use for conversation in conversations for use in conversation.tool_uses]
    calls, failures = Counter(use.tool for use in uses), Counter(use.tool for use in uses if use.error)
    metrics = {
        "tools/call_frequency": len(uses) / len(conversations),
        "tools/failure_frequency": failures.total() / max(1, len(uses)),
    }
    for tool in tools:
        metrics[f"tools/{tool}/call_frequency"] = calls[tool] / len(conversations)
        if calls[tool]:  # a 0 in its place would lower the mean of a row that covers several steps
            metrics[f"tools/{tool}/failure_frequency"] = failures[tool] / calls[tool]
    return metrics


def part_errors(rollout: Rollout) -> Metrics:
    """The standard error of each part of an environment's reward."""
    errors = {}
    for part in _parts([a.conversation for a in rollout.answers if a.conversation and not a.has_failed]):
        by_group = torch.tensor(_part_values(rollout.answers, part), dtype=torch.float64).view_as(rollout.totals)
        errors[f"rewards/{part}/stderr"] = _standard_error(by_group)
    return errors


def _part_values(answers: Sequence[Answer], part: str) -> list[float]:
    """Return one part of each episode's reward. A failed episode gets the worst, or NaN if it stays unscored."""
    values = [answer.conversation.parts.get(part, 0.0) if answer.conversation else 0.0 for answer in answers]
    worst = min(0.0, *values)
    return [
        value if not answer.has_failed else worst if answer.episode.loss_positions else math.nan
        for answer, value in zip(answers, values, strict=True)
    ]


def _parts(conversations: Sequence[Conversation]) -> list[str]:
    return sorted({part for conversation in conversations for part in conversation.parts} - {TOTAL_REWARD})


def _standard_error(values: Tensor) -> float:
    """Of the mean of [groups, answers]. The answers to one prompt are not independent, so it comes from the groups."""
    means = values.nanmean(-1)
    means = means[~means.isnan()]
    return means.std().item() / math.sqrt(len(means)) if len(means) > 1 else math.nan


def reward_metrics(names: Sequence[str], scores: Scores, totals: Tensor, with_errors: bool = False) -> Metrics:
    """The mean, spread and failures of each reward and of `totals`, which is [groups, answers].

    `with_errors` adds standard errors.
    """
    metrics = {name: fmean(values) for name, values in scores.context.metrics.items()}
    series = [("reward", "reward_", totals)]
    series += [(f"rewards/{n}/mean", f"rewards/{n}/", v) for n, v in zip(names, scores.values.T, strict=True)]
    for mean_name, prefix, values in series:
        scored = values[~values.isnan()]
        std = scored.std().item() if len(scored) > 1 else math.nan
        metrics |= {mean_name: scored.mean().item(), f"{prefix}std": std}
        if with_errors:
            metrics[f"{prefix}stderr"] = _standard_error(values.reshape(totals.shape))
    for name, failed in zip(names, scores.failed.T, strict=True):
        metrics[f"rewards/{name}/errors"] = int(failed.sum())
    metrics["frac_unscored"] = totals.isnan().double().mean().item()
    return metrics


def recall_metrics(name: str, labels: Sequence[str], hits: Tensor) -> Metrics:
    by_label: dict[str, list[float]] = {}
    for label, hit in zip(labels, hits.tolist(), strict=True):
        if not math.isnan(hit):
            by_label.setdefault(label, []).append(hit)
    if not 0 < len(by_label) <= MAX_RECALL_LABELS:
        return {}
    recalls = {f"rewards/{name}/recall/{label}": fmean(by_label[label]) for label in sorted(by_label)}
    return {f"rewards/{name}/mean_recall": fmean(recalls.values()), **recalls}
