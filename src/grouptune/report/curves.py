"""Arrange the metrics of a log into titled charts, for the terminal and the page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grouptune.doctor.log import REWARD_FAILURES, Metric, RunLog, Series
from grouptune.doctor.scores import held_out_rewards, standard_error_names

MAX_REWARD_CHARTS = 64  # further rewards are among the other metrics
HELD_OUT = ", held out"  # ends a label
SCORES = {
    "mean_token_accuracy": "Token accuracy",
    "accuracy": "Accuracy",
    "f1": "F1",
    "wer": "Word error rate",
    "cer": "Character error rate",
}


@dataclass(frozen=True)
class Chart:
    """A title and the curves of one run that are drawn together under it."""

    title: str
    curves: dict[str, Series]  # by label: one from training, one from held-out rows, or both
    logarithmic: bool = False
    is_result: bool = False  # its figures belong in the header


def charts_of(log: RunLog, with_each_reward: bool | None = None) -> list[Chart]:
    """Return the main charts for which the log has data, the most informative first.

    By default each reward has a chart beside the total's, unless it is the total.
    """
    logged, names = log.as_logged, reward_names(log)
    is_one_reward = has_one_reward(log)
    each = names[:MAX_REWARD_CHARTS] if (not is_one_reward if with_each_reward is None else with_each_reward) else []
    label = names[0] if is_one_reward else "reward"
    total = {label: logged(Metric.REWARD), label + HELD_OUT: logged(Metric.HELD_OUT_REWARD)}
    failures = (log[f"rewards/{name}/{suffix}"] for name in names for suffix in REWARD_FAILURES)
    inferred_ties = {"all tied": log.ties} if not log[Metric.TIES] and log.ties.values.any() else {}
    accuracy = Metric.PREFERENCE_ACCURACY.value[0]
    sets = [curve.name for curve in log.held_out_losses if curve.name != "eval_loss"]
    losses = [Chart("Loss", _metric(log, "loss", "loss"), is_result=True)]
    losses += [Chart(f"Loss: {name}", {name: logged(name)}, is_result=True) for name in sets]
    charts = [
        Chart("Reward", total, is_result=True),
        *(Chart(f"Reward: {name}", _reward(log, name), is_result=not is_one_reward) for name in each),
        *([] if log.kind == "rl" else losses),
        Chart("Preferred answer wins", _metric(log, accuracy, "accuracy"), is_result=True),
        *(Chart(title, _metric(log, name, name), is_result=True) for name, title in SCORES.items()),
        Chart("Same likeliest token as the teacher", _metric(log, Metric.TEACHER_AGREEMENT.value[0], "agreement")),
        Chart("Preference margin", {"margin": logged(Metric.PREFERENCE_MARGIN)}),
        Chart("Groups that tie", {"tied": logged(Metric.TIES)}),
        Chart("Steps in which every group ties", inferred_ties),
        Chart("Spread of rewards", {"reward_std": logged(Metric.REWARD_SPREAD)}),
        Chart("Answer length", {"length": logged(Metric.LENGTH)}),
        Chart("Answers cut off", {"cut off": logged(Metric.TRUNCATED)}),
        Chart("KL to the reference", {"kl": logged(Metric.KL) or logged(Metric.SEQUENCE_KL)}),
        Chart("Entropy", {"entropy": logged(Metric.ENTROPY) or -logged(Metric.NEGATIVE_ENTROPY)}),
        Chart("Gradient norm", {"grad_norm": logged(Metric.GRADIENT_NORM)}, logarithmic=True),
        *([Chart("Policy loss", {"loss": logged(Metric.LOSS)})] if log.kind == "rl" else []),
        Chart("Learning rate", {"learning_rate": logged(Metric.LEARNING_RATE)}),
        Chart("Weight change", {"weight_change": logged(Metric.WEIGHT_CHANGE)}),
        Chart("Share of the commonest answer", {"commonest answer": logged(Metric.COMMONEST_ANSWER)}),
        Chart("Gap between sampler and trainer", {"sampler gap": logged(Metric.SAMPLER_GAP)}),
        *(Chart(f"Failures: {curve.name}", {curve.name: curve}) for curve in failures if curve.values.any()),
    ]
    charts = [replace(chart, curves={label: own for label, own in chart.curves.items() if own}) for chart in charts]
    charts = [chart for chart in charts if chart.curves]
    results = sum(chart.is_result for chart in charts)
    return [*charts[:results], *_task_charts(log), *charts[results:]]


def _task_charts(log: RunLog) -> list[Chart]:
    """Return the charts of the metrics that each task of a mixture has for itself, with all tasks' results first."""
    charts = []
    for task, own in log.tasks.items():
        for chart in charts_of(own):
            names = {label: log.name_of(task, curve.name) for label, curve in chart.curves.items()}
            if any(name != chart.curves[label].name for label, name in names.items()):
                curves = {f"{task}: {label}": replace(chart.curves[label], name=name) for label, name in names.items()}
                charts.append(replace(chart, title=f"{task}: {chart.title}", curves=curves))
    return sorted(charts, key=lambda chart: not chart.is_result)


def other_metrics(log: RunLog, charts: Iterable[Chart]) -> list[Series]:
    """Return the metrics of a log that none of the given charts shows, sorted by name."""
    shown = {curve.name for chart in charts for curve in chart.curves.values()}
    errors = {error for name in log.metrics for error in standard_error_names(name)}  # drawn with their curves
    return [log.metrics[name] for name in sorted(log.metrics.keys() - shown - errors)]


def reward_names(log: RunLog) -> Sequence[str]:
    return list(dict.fromkeys([*log.rewards, *held_out_rewards(log)]))


def has_one_reward(log: RunLog) -> bool:
    """Return whether the log has a single reward function, whose values are those of the total."""
    if len(names := reward_names(log)) != 1:
        return False
    totals = log.as_logged(Metric.REWARD), log.as_logged(Metric.HELD_OUT_REWARD)
    return all(
        len(own) == len(total) and np.allclose(own.values, total.values, rtol=1e-4, atol=0, equal_nan=True)
        for own, total in zip(_reward(log, names[0]).values(), totals, strict=True)
        if own
    )


def _metric(log: RunLog, name: str, label: str) -> dict[str, Series]:
    return {label: log.as_logged(name), label + HELD_OUT: log.as_logged(f"eval_{name}")}


def _reward(log: RunLog, name: str) -> dict[str, Series]:
    training, held_out = log.rewards.get(name, Series()).name, held_out_rewards(log).get(name)
    return {name: log.as_logged(training), name + HELD_OUT: log.as_logged(held_out) if held_out else Series()}
