"""Run every check on a log, and drop the findings that another finding explains."""

from dataclasses import dataclass

from grouptune.doctor.advice import ENTRIES
from grouptune.doctor.checks import (  # noqa: F401 - they fill ENTRIES
    environments,
    finiteness,
    inputs,
    lengths,
    preferences,
    progress,
    proxies,
    rows,
    signal,
    stability,
    updates,
)
from grouptune.doctor.checks.gains import held_out_gain, is_held_out_unchanged
from grouptune.doctor.checks.levels import Standing, describe_levels, standing
from grouptune.doctor.findings import SEVERITIES, Finding
from grouptune.doctor.readers.names import Kind, Metric
from grouptune.doctor.readers.trainer_state import RunLog

CODES = sorted(ENTRIES, key=lambda code: ENTRIES[code].rank)


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    steps: int
    findings: tuple[Finding, ...]  # the most important first
    unjudged: dict[str, tuple[str, ...]]  # a metric that the log lacks -> the codes that need it
    standing: Standing = "unknown"  # of the task's rewards at the end
    levels: str = ""  # the same in sentences
    gain: str = ""  # a clear gain on held-out rows, as a sentence
    lacks_gain: bool = False  # held-out rows score as before training, although there was room to gain


def diagnose(log: RunLog) -> Diagnosis:
    found = [finding for entry in ENTRIES.values() if (finding := entry.check(log))]
    told = [effect for effect in found if not any(_explains(cause, effect) for cause in found)]
    told.sort(key=lambda finding: (-SEVERITIES.index(finding.severity), finding.rank))
    unjudged = _codes_by_missing_metric(log, {finding.code for finding in found})
    level, gain = standing(log), held_out_gain(log)
    lacks_gain = not gain and level != "top" and is_held_out_unchanged(log)
    return Diagnosis(log.kind, log.steps, tuple(told), unjudged, level, describe_levels(log), gain, lacks_gain)


def _explains(cause: Finding, effect: Finding) -> bool:
    if cause.code == "nonfinite" and cause.severity != "error":  # the run survived it
        return False
    return effect.code in cause.explains and cause.is_at_least(effect.severity)


def _codes_by_missing_metric(log: RunLog, found: set[str]) -> dict[str, tuple[str, ...]]:
    needs: list[tuple[Metric | str, object, tuple[str, ...]]] = [
        (Metric.GRADIENT_NORM, None, ("gradient_growth", "gradient_scale")),
        (Metric.WEIGHT_CHANGE, None, ("weights_frozen",)),
    ]
    if log.kind == "rl":
        has_no_penalty = log.settings.get("beta") == 0
        needs += [
            (Metric.REWARD, None, ("reward_flat", "saturated", "divergence")),
            ("rewards/NAME/mean", log.rewards, ("dead_reward", "proxy_wins")),
            (Metric.TIES, log.ties, ("no_signal",)),
            (Metric.TRUNCATED, None, ("truncation",)),
            (Metric.LENGTH, None, ("length_drift",)),
            (Metric.KL, has_no_penalty, ("reference_mismatch", "kl_dominates")),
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
