"""Which curves of a log are worth showing, and which of them share a chart."""

from dataclasses import dataclass

import numpy as np

from grouptune.doctor.findings import figure
from grouptune.runlog.names import REWARD_FAILURES, Metric
from grouptune.runlog.reading import RunLog
from grouptune.runlog.series import Series

MAX_CURVES = 8  # in one chart


@dataclass(frozen=True)
class Chart:
    title: str
    curves: dict[str, Series]  # by label
    logarithmic: bool = False


def charts_of(log: RunLog) -> list[Chart]:
    """The charts for which the log has data, the most informative first."""
    held_out_losses = {} if log.kind == "rl" else {curve.name: curve for curve in log.held_out_losses}
    failures = (log[f"rewards/{name}/{suffix}"] for name in log.rewards for suffix in REWARD_FAILURES)
    loss = Chart("Loss", {"loss": log[Metric.LOSS], **held_out_losses})
    reward = log[Metric.REWARD]
    is_one_reward = len(log.rewards) == 1 and _are_alike(next(iter(log.rewards.values())), reward)
    inferred_ties = {"all tied": log.ties} if not log[Metric.TIES] and log.ties.values.any() else {}
    accuracy = log[Metric.PREFERENCE_ACCURACY] or (log["accuracy"] if log.kind == "preference" else Series())
    accuracies = {"accuracy": accuracy, "held out": log[f"eval_{accuracy.name}"]} if accuracy else {}
    charts = [
        Chart("Reward", {"reward": reward, "eval_reward": log[Metric.HELD_OUT_REWARD]}),
        Chart("Each reward", {} if is_one_reward else log.rewards),
        *([] if log.kind == "rl" else [loss]),
        Chart("Preferred answer wins", accuracies),
        Chart("Same likeliest token as the teacher", {"agreement": log[Metric.TEACHER_AGREEMENT]}),
        Chart("Preference margin", {"margin": log[Metric.PREFERENCE_MARGIN]}),
        Chart("Groups that tie", {"tied": log[Metric.TIES]}),
        Chart("Steps in which every group ties", inferred_ties),
        Chart("Spread of rewards", {"reward_std": log[Metric.REWARD_SPREAD]}),
        Chart("Answer length", {"length": log[Metric.LENGTH]}),
        Chart("Answers cut off", {"cut off": log[Metric.TRUNCATED]}),
        Chart("KL to the reference", {"kl": log[Metric.KL] or log[Metric.SEQUENCE_KL]}),
        Chart("Entropy", {"entropy": log.entropy}),
        Chart("Gradient norm", {"grad_norm": log[Metric.GRADIENT_NORM]}, logarithmic=True),
        *([loss] if log.kind == "rl" else []),
        Chart("Learning rate", {"learning_rate": log[Metric.LEARNING_RATE]}),
        Chart("Weight change", {"weight_change": log[Metric.WEIGHT_CHANGE]}),
        Chart("Share of the commonest answer", {"commonest answer": log[Metric.COMMONEST_ANSWER]}),
        Chart("Gap between sampler and trainer", {"sampler gap": log[Metric.SAMPLER_GAP]}),
        Chart("Reward failures", {curve.name: curve for curve in failures if curve.values.any()}),
    ]
    return [
        Chart(chart.title, dict(logged[:MAX_CURVES]), chart.logarithmic)
        for chart in charts
        if (logged := [(label, curve) for label, curve in chart.curves.items() if curve])
    ]


def _are_alike(first: Series, second: Series) -> bool:
    return len(first) == len(second) and np.allclose(first.values, second.values, rtol=1e-4, atol=0)


def start_and_end(curve: Series) -> str:
    """The text "start → end" for a curve. Each is a mean of a few rows, since single rows are noisy."""
    rows = min(max(1, len(curve) // 10), 5)
    return f"{figure(curve[:rows].mean)} → {figure(curve.tail(0.1, rows).mean)}"
