"""Check whether answers are cut off at the length cap, and whether their length drifts."""

from grouptune.doctor.findings import Finding, Severity, figure, finding
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.scores import held_out_gain, training_gain
from grouptune.doctor.statistics import MIN_ROWS, PATIENCE, change_point, level, rises, shift

ONE_WORD = 6  # tokens; such a cap ends the answer on purpose, provided that the rewards can tell answers apart
ROWS_TO_DIVERGE = 8  # in which the checks for divergence see a run that broke at once
SHORT_ANSWER = 32  # tokens; labels and numbers can have one fixed length, and have no reasoning to lose


def truncation(log: RunLog) -> Finding | None:
    """Detect a length cap that cuts off most answers, now or early in the run."""
    if log.kind == "distillation":  # the teacher judges every token, of a cut answer too
        return None
    truncated = log[Metric.TRUNCATED]
    if not truncated:
        return _mean_length_at_the_cap(log)
    stretches = [truncated, truncated[change_point(truncated.values) :]] if len(truncated) > 5 else [truncated]
    cut = next((part for part in stretches if _is_mostly_truncated(part)), None)
    if cut is None:
        return _cut_off_at_first(log, truncated)
    cut = cut[int((cut.values > 0.5).argmax()) :]
    is_from_the_start = len(cut) == len(truncated)
    # Answers that did fit may have been ruined by the updates, and then a higher cap is the wrong advice.
    if log.steps < 2 or not (is_from_the_start or (len(cut) >= 5 and len(truncated) >= ROWS_TO_DIVERGE)):
        return None
    cap = _length_cap(log)
    evidence = f"{cut.mean:.0%} of the answers are cut off at the cap{f' of {cap:,} tokens' if cap else ''}."
    is_one_word = cap and cap <= ONE_WORD and log.ties and log.ties[:3].mean < 0.8
    if is_one_word or (cut.span[0] <= truncated.head(0.1).span[1] and _is_by_design(log, cut.mean)):
        return finding(log, "truncation/deliberate", "info", cut.span, evidence, truncated)
    # Where the cap has left nothing to learn from since the first step, it goes before the rewards that never fire.
    # But it does not explain a reward that pays every answer.
    is_unpaid = not (log[Metric.REWARD].values > 0).all()
    is_all_tied = log.ties.duration >= PATIENCE and log.ties.mean > 0.9
    is_fatal = is_from_the_start and cut.values[0] > 0.9 and is_all_tied and is_unpaid
    return finding(log, "truncation", "error" if is_fatal else "warning", cut.span, evidence, truncated)


def length_drift(log: RunLog) -> Finding | None:
    """Detect answers that have become much shorter or much longer during the run."""
    length = log[Metric.LENGTH]
    if log.kind == "distillation" or len(length) < MIN_ROWS or length.values.min() <= 0:
        return None
    start, end = length.head(0.1, 4), length.tail(0.15, 4)
    ratio = end.median / start.median
    severity: Severity
    if ratio <= 0.5 and shift(end, start).exceeds(0, 0.01):
        case, detail = "length_drift/shorter", ""
        # Learning a format often halves the length.
        is_drastic = ratio <= 1 / 3 and start.median > 2 * SHORT_ANSWER
        is_unpaid = start.median > SHORT_ANSWER and not rises(log[Metric.REWARD])
        severity = "warning" if is_drastic or is_unpaid else "info"
    elif ratio >= 1.5 and shift(start, end).exceeds(0, 0.01):
        case, detail = "length_drift/longer", _nearness_to_the_cap(log, start, end)
        if not detail and ratio < 2:
            return None
        severity = "warning" if detail else "info"
    else:
        return None
    evidence = f"The mean length went from {figure(start.median)} to {figure(end.median)} tokens{detail}."
    return finding(log, case, severity, length[change_point(length.values) :].span, evidence, length)


def _is_mostly_truncated(truncated: Series) -> bool:
    if truncated.tail(0.25, 3).mean <= 0.5:  # the model has learned to stop
        return False
    if truncated.values.min() > 0.5 and truncated.mean >= (0.65 if len(truncated) >= 3 else 0.85):
        return True
    return len(truncated) >= 3 and level(truncated).exceeds(0.5, 0.02)


def _is_by_design(log: RunLog, share: float) -> bool:
    """Return whether a cap that has ended this share of all answers is harmless, since the task is learned under it."""
    return share >= 0.95 and bool(training_gain(log) or held_out_gain(log))


def _cut_off_at_first(log: RunLog, truncated: Series) -> Finding | None:
    """Detect a cap that the model has learned to fit. It is a warning if that took a quarter of the run."""
    if len(truncated) <= 5:
        return None
    early = truncated[: change_point(truncated.values)]
    if len(early) < 3 or early.mean < 0.85:
        return None
    evidence = f"{early.mean:.0%} of the answers were cut off until step {early.span[1]:,}."
    severity: Severity = "warning" if early.duration >= max(PATIENCE, log.steps / 4) else "info"
    return finding(log, "truncation/outgrown", severity, early.span, evidence, truncated)


def _length_cap(log: RunLog) -> int | None:
    """Return the length cap from the settings, or else the longest answer of a run in which some were cut off."""
    longest = log[Metric.LONGEST]
    shown = round(longest.values.max()) if longest and log[Metric.TRUNCATED].values.any() else None
    return log.settings.max_tokens or shown


def _mean_length_at_the_cap(log: RunLog) -> Finding | None:
    """Detect truncation from the mean length, which is all that early TRL logs.

    The mean repeats its maximum exactly when whole batches are cut off.
    """
    length = log[Metric.LENGTH]
    if len(length) < 3:
        return None
    cap, late = length.values.max(), length.tail(0.5, 3)
    full = late[late.values == cap]
    if cap < SHORT_ANSWER or cap % 1 or len(full) < max(3, len(late) / 3) or late.mean < 0.9 * cap:
        return None
    evidence = (
        f"The mean length is exactly {cap:,.0f} tokens, which must be the cap, "
        f"in {len(full):,} of the last {len(late):,} logged steps."
    )
    at_the_cap = length[length.values == cap]
    if _is_by_design(log, length.mean / cap):
        return finding(log, "truncation/deliberate", "info", at_the_cap.span, evidence, length)
    return finding(log, "truncation", "warning", at_the_cap.span, evidence, length)


def _nearness_to_the_cap(log: RunLog, start: Series, end: Series) -> str:
    truncated, cap = log[Metric.TRUNCATED], _length_cap(log)
    before, after = truncated.between(*start.span), truncated.between(*end.span)
    if before and after and after.mean >= before.mean + 0.15:
        return f", and the share that is cut off from {before.mean:.0%} to {after.mean:.0%}"
    return f", near the cap of {cap:,}" if cap and end.median >= 0.8 * cap else ""
