"""Statistics of answers and rewards, under TRL's names where it has one."""

import math
from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from grouptune.episodes import Episode, Stop
from grouptune.rewards.runner import Scores
from grouptune.runlog.state import Metrics

MAX_RECALL_LABELS = 100  # with more, the column holds answers and not classes


def answer_metrics(episodes: Sequence[Episode]) -> Metrics:
    lengths = [len(episode.chosen) for episode in episodes]
    ended = [len(episode.chosen) for episode in episodes if episode.stop is not Stop.LENGTH]
    metrics = {"completions/clipped_ratio": 1 - len(ended) / len(lengths)}
    for kind, values in (("length", lengths), ("terminated_length", ended or [0])):
        metrics |= {
            f"completions/mean_{kind}": fmean(values),
            f"completions/min_{kind}": min(values),
            f"completions/max_{kind}": max(values),
        }
    metrics["entropy"] = fmean(entropy for episode in episodes for entropy in episode.entropies)
    return metrics


def reward_metrics(names: Sequence[str], scores: Scores, totals: Tensor, with_errors: bool = False) -> Metrics:
    """`with_errors` adds standard errors, which hold only if no two answers share a prompt."""
    metrics = {name: fmean(values) for name, values in scores.context.metrics.items()}
    series = [("reward", "reward_", totals)]
    series += [(f"rewards/{n}/mean", f"rewards/{n}/", v) for n, v in zip(names, scores.values.T, strict=True)]
    for mean_name, prefix, values in series:
        scored = values[~values.isnan()]
        std = scored.std().item() if len(scored) > 1 else math.nan
        metrics |= {mean_name: scored.mean().item(), f"{prefix}std": std}
        if with_errors:
            metrics[f"{prefix}stderr"] = std / math.sqrt(max(len(scored), 1))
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
