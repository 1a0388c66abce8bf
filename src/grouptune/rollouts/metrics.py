"""Statistics of answers and rewards, under TRL's names where it has one."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from grouptune.core.episodes import Answer, Conversation, Stop, label_text
from grouptune.core.state import Metrics
from grouptune.rewards.builtin.label import LabelReward
from grouptune.rewards.protocol import Reward
from grouptune.rollouts.environments.protocol import TOTAL_REWARD
from grouptune.rollouts.groups import Rollout

MAX_RECALL_LABELS = 100  # with more, the column holds answers and not classes


def rollout_metrics(rollout: Rollout, rewards: Mapping[str, Reward], has_turns: bool, is_held_out: bool) -> Metrics:
    """Summarise a rollout's rewards, lengths and conversations. Held-out ones also get standard errors and recall."""
    answers = rollout.answers
    metrics = _reward_metrics(list(rewards), rollout, is_held_out) if rewards else {}
    metrics |= length_metrics(answers) | _commonest_answer([answer for answer in answers if not answer.has_failed])
    if has_turns:
        metrics |= {k: value for k, value in conversation_metrics(rollout, is_held_out).items() if k not in metrics}
    for hits, (name, reward) in zip(rollout.scores.values.T, rewards.items(), strict=True):
        if is_held_out and isinstance(reward, LabelReward):
            metrics |= _recall(name, [label_text(answer.prompt.row.get(reward.column)) for answer in answers], hits)
    return metrics


def length_metrics(answers: Sequence[Answer]) -> Metrics:
    """Summarise the answers' lengths in tokens, and how many were cut off. Failed episodes are left out."""
    if not (episodes := [answer.episode for answer in answers if not answer.has_failed]):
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
    return metrics


def _commonest_answer(answers: Sequence[Answer]) -> Metrics:
    """Return the share of answers that equal the commonest one, unless all the prompts are the same."""
    if len({answer.prompt.tokens for answer in answers}) < 2:
        return {}
    texts = (tuple(a.episode.loss_tokens) if a.conversation else a.text.strip() for a in answers)
    return {"frac_commonest_answer": max(Counter(texts).values()) / len(answers)}


def conversation_metrics(rollout: Rollout, with_errors: bool = False) -> Metrics:
    """Summarise why conversations ended, their turns, the parts of their rewards, and their tool calls."""
    answers = rollout.answers
    stops = Counter(answer.episode.stop for answer in answers)
    metrics: Metrics = {f"stops/{stop}": stops[stop] / len(answers) for stop in Stop if stop is not Stop.DATA}
    metrics["environment/errors"] = sum(answer.fault is not None for answer in answers)
    if not (whole := [answer.conversation for answer in answers if answer.conversation and not answer.has_failed]):
        return metrics
    metrics["turns/mean"], metrics["turns/max"] = fmean(c.turns for c in whole), max(c.turns for c in whole)
    for part in sorted({part for conversation in whole for part in conversation.parts} - {TOTAL_REWARD}):
        values = torch.tensor(_part_values(answers, part), dtype=torch.float64)
        metrics |= _summary(f"rewards/{part}/mean", values, rollout, with_errors)
    return metrics | _tool_metrics(whole)


def _tool_metrics(conversations: Sequence[Conversation]) -> Metrics:
    """Return the tool calls per episode and the share that fail, for all tools together and for each one."""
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


def _part_values(answers: Sequence[Answer], part: str) -> list[float]:
    """Return one part of each episode's reward. A failed episode gets the worst, or NaN if it stays unscored."""
    values = [answer.conversation.parts.get(part, 0.0) if answer.conversation else 0.0 for answer in answers]
    worst = min(0.0, *values)
    return [
        value if not answer.has_failed else worst if answer.episode.loss_positions else math.nan
        for answer, value in zip(answers, values, strict=True)
    ]


def standard_error(sums: Tensor, counts: Tensor) -> float:
    """Return the standard error of a mean, from each row's sum and count. Terms within a row are not independent."""
    residuals = sums - sums.sum() / counts.sum() * counts
    return (residuals.std() * math.sqrt(len(sums)) / counts.sum()).item() if len(sums) > 1 else math.nan


def _summary(name: str, values: Tensor, rollout: Rollout, with_error: bool) -> Metrics:
    """Return the mean of `values` under `name`, their standard deviation and, with `with_error`, the standard error."""
    prefix = name.removesuffix("mean") if "/" in name else f"{name}_"
    scored, means = values[~values.isnan()], values.reshape(len(rollout.previews), -1).nanmean(-1)
    means = means[~means.isnan()]
    summary = {name: scored.mean().item(), f"{prefix}std": scored.std().item() if len(scored) > 1 else math.nan}
    return summary | ({f"{prefix}stderr": standard_error(means, torch.ones_like(means))} if with_error else {})


def _reward_metrics(names: Sequence[str], rollout: Rollout, with_errors: bool) -> Metrics:
    """Return the mean, spread and failures of each reward and of their total, and on request standard errors."""
    scores, totals = rollout.scores, rollout.totals
    metrics = {name: fmean(values) for name, values in scores.context.metrics.items()}
    metrics |= _summary("reward", totals, rollout, with_errors)
    for name, values, failed in zip(names, scores.values.T, scores.failed.T, strict=True):
        if name != rollout.unused_reward:
            metrics |= _summary(f"rewards/{name}/mean", values, rollout, with_errors)
            metrics[f"rewards/{name}/errors"] = int(failed.sum())
    metrics["frac_unscored"] = totals.isnan().double().mean().item()
    return metrics


def _recall(name: str, labels: Sequence[str], hits: Tensor) -> Metrics:
    """Return the share of right answers for each gold label, and the mean of those shares."""
    by_label: dict[str, list[float]] = {}
    for label, hit in zip(labels, hits.tolist(), strict=True):
        if not math.isnan(hit):
            by_label.setdefault(label, []).append(hit)
    if not 0 < len(by_label) <= MAX_RECALL_LABELS:
        return {}
    recalls = {f"rewards/{name}/recall/{label}": fmean(by_label[label]) for label in sorted(by_label)}
    return {f"rewards/{name}/mean_recall": fmean(recalls.values()), **recalls}
