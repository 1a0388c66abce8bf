"""Run every check on a log, and say which checks it has too few metrics for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grouptune.core.tasks import task_key
from grouptune.doctor.advice import reconcile
from grouptune.doctor.checks import CHECKS
from grouptune.doctor.findings import Finding
from grouptune.doctor.log import Metric, RunLog
from grouptune.doctor.mixtures import of_mixture


@dataclass(frozen=True)
class Diagnosis:
    """The doctor's findings on one log, and the checks that the log has too few metrics for."""

    log: RunLog
    findings: tuple[Finding, ...]  # the most important first
    unjudged: dict[str, tuple[str, ...]]  # for each missing metric, the codes that need it
    tasks: Mapping[str, "Diagnosis"] = field(default_factory=dict)  # of a mixture: each task's by itself


def diagnose(log: RunLog) -> Diagnosis:
    """Run all checks on a log and return the root causes of what they find, the most severe first."""
    if tasks := {name: diagnose(own) for name, own in log.tasks.items()}:
        findings = of_mixture(log, {name: own.findings for name, own in tasks.items()})
        unjudged = {
            metric if all(metric in other.unjudged for other in tasks.values()) else task_key(name, metric): codes
            for name, own in tasks.items()
            for metric, codes in own.unjudged.items()
        }
        return Diagnosis(log, tuple(findings), unjudged, tasks)
    found = [finding for check in CHECKS if (finding := check(log))]
    training = log.as_logged(Metric.REWARD) or log.as_logged(Metric.LOSS)
    causes = reconcile(found, training.span[0] if training else 1)
    return Diagnosis(log, tuple(causes), _codes_by_missing_metric(log, {finding.code for finding in found}))


def _codes_by_missing_metric(log: RunLog, found: set[str]) -> dict[str, tuple[str, ...]]:
    # Each need is a metric, whatever else will do in its place, and the codes that depend on it.
    needs: list[tuple[Metric | str, object, tuple[str, ...]]] = [
        (Metric.GRADIENT_NORM, None, ("no_gradient", "gradient_growth", "gradient_scale")),
        (Metric.WEIGHT_CHANGE, None, ("weights_frozen",)),
    ]
    if log.kind == "rl":
        needs += [
            (Metric.REWARD, None, ("reward_flat", "saturated", "divergence")),
            ("rewards/NAME/mean", log.rewards, ("dead_reward", "proxy_wins")),
            (Metric.TIES, log.ties, ("no_signal",)),
            (Metric.TRUNCATED, None, ("truncation",)),
            (Metric.LENGTH, None, ("length_drift",)),
            (Metric.KL, log.settings.beta == 0 or log[Metric.SEQUENCE_KL], ("reference_mismatch", "kl_dominates")),
            (Metric.ENTROPY, log.entropy, ("entropy_collapse",)),
            (Metric.COMMONEST_ANSWER, None, ("constant_answer",)),
            (Metric.SAMPLER_GAP, None, ("sampler_mismatch",)),
            ("rewards/NAME/errors", any(log[f"rewards/{name}/errors"] for name in log.rewards), ("reward_errors",)),
        ]
    else:
        needs += [
            (Metric.LOSS, None, ("loss_flat", "divergence")),
            ("eval_loss", any(log.held_out_losses), ("overfitting",)),
        ]
    return {
        metric.value[0] if isinstance(metric, Metric) else metric: open_codes
        for metric, substitute, codes in needs
        if not (substitute or log[metric]) and (open_codes := tuple(code for code in codes if code not in found))
    }
