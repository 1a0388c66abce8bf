"""Check that the model uses its input, and name the training rows that teach it nothing."""

import re
from collections.abc import Sequence
from dataclasses import fields

from grouptune.core.baselines import LOSS, MIN_ROWS, Comparison
from grouptune.doctor.findings import Finding, figure, finding
from grouptune.doctor.log import RunLog
from grouptune.doctor.statistics import Estimate
from grouptune.runs.tied_rows import LEVELS, TIED_ROWS_FILE, TiedRow, TiedRows

# A gain that would show the input to matter, as a share of `Comparison.scale`.
WORTHWHILE_REWARD, WORTHWHILE_LOSS = 1 / 3, 0.05
NEGLIGIBLE = 0.1  # of that: a smaller gain counts as none, however significant
WORDING = {
    "shuffled_prompts": "with the prompts shuffled among the rows",
    "shuffled_images": "with the images shuffled among the rows",
    "constant_answer": "for one constant answer",
}
GAIN = re.compile(rf"(eval_baselines/(.+)/({'|'.join(WORDING)})/)gain", re.DOTALL)
NAMED_ROWS = 5  # of each level
LEVEL_NAMES = {"bottom": "at the bottom", "middle": "short of the top", "top": "at the top"}


def ignores_input(log: RunLog) -> Finding | None:
    """Detect a model that scores no better on held-out rows than with shuffled inputs or one constant answer."""
    by_baseline: dict[str, dict[str, Comparison]] = {baseline: {} for baseline in WORDING}
    for match in filter(None, map(GAIN.fullmatch, log.metrics)):
        final = [log[match[1] + field.name].between(log.steps, log.steps) for field in fields(Comparison)]
        if all(final) and (comparison := Comparison(*(row.mean for row in final))).rows >= MIN_ROWS:
            by_baseline[match[3]][match[2]] = comparison
    # One measure that gains is enough to show that the input is used.
    unbeaten = {name: own for name, own in by_baseline.items() if own and not any(map(_gains, own, own.values()))}
    shuffled = [baseline for baseline in unbeaten if baseline != "constant_answer"]
    if not shuffled and not (unbeaten and all(own.gain <= 0 for own in unbeaten["constant_answer"].values())):
        return None
    evidence = " ".join(
        _describe(measure, baseline, comparison)
        for baseline, comparisons in unbeaten.items()
        for measure, comparison in comparisons.items()
    )
    if not shuffled:
        return finding(log, "ignores_input/weak", "info", (log.steps, log.steps), evidence)
    is_sure = any(all(_rules_out_a_gain(*item) for item in unbeaten[baseline].items()) for baseline in shuffled)
    evidence += "" if is_sure else " More held-out rows are needed to rule out a worthwhile gain."
    case = "ignores_input/images" if "shuffled_images" in shuffled else "ignores_input"
    return finding(log, case, "warning" if is_sure else "info", (log.steps, log.steps), evidence)


def tied_rows(log: RunLog) -> Finding | None:
    """Name the training rows whose answers all get the same reward each time that the row is drawn."""
    saved = TiedRows.read(log.folder, log.task) if log.folder else None
    if saved is None or not 1 <= saved.step <= log.steps:  # the log may be that of an earlier checkpoint
        return None
    by_level = {level: [row for row in saved.rows if row.level == level] for level in LEVELS}
    counts = [f"{len(rows):,} {LEVEL_NAMES[level]} ({_places(rows)})" for level, rows in by_level.items() if rows]
    if not counts:
        return None
    evidence = (
        f"Of {saved.redrawn:,} rows that were drawn more than once, these keep tying: {'; '.join(counts)}. The run's "
        f"rewards range from {figure(saved.lowest)} to {figure(saved.highest)}. {TIED_ROWS_FILE} lists every such row."
    )
    return finding(log, "tied_rows", "info", (1, saved.step), evidence)


def _places(rows: Sequence[TiedRow]) -> str:
    """List the rows that were drawn most often, naming their file once, as in "train.jsonl, line 7, line 9"."""
    first, *others = (row.place for row in sorted(rows, key=lambda row: -row.draws)[:NAMED_ROWS])
    file = first.rpartition(", ")[0] + ", "
    return ", ".join([first, *(place.removeprefix(file) for place in others), *["…"] * (len(rows) > NAMED_ROWS)])


def _worthwhile(measure: str, comparison: Comparison) -> float:
    return comparison.scale * (WORTHWHILE_LOSS if measure == LOSS else WORTHWHILE_REWARD)


def _gain(comparison: Comparison) -> Estimate:
    return Estimate(comparison.gain, comparison.gain_stderr, comparison.rows / 2 - 1)  # the rows come in pairs


def _gains(measure: str, comparison: Comparison) -> bool:
    worthwhile = _worthwhile(measure, comparison)
    is_significant = _gain(comparison).exceeds(0, 0.05) and comparison.gain > NEGLIGIBLE * worthwhile
    return is_significant or comparison.gain >= worthwhile


def _rules_out_a_gain(measure: str, comparison: Comparison) -> bool:
    return _gain(comparison).upper_bound(0.05) < _worthwhile(measure, comparison)


def _describe(measure: str, baseline: str, comparison: Comparison) -> str:
    own = comparison.score - comparison.gain if measure == LOSS else comparison.score + comparison.gain
    return (
        f"On {comparison.rows:,.0f} held-out rows {measure} is {figure(own)}, and {figure(comparison.score)} "
        f"{WORDING[baseline]}: a gain of {figure(comparison.gain)} ± {figure(comparison.gain_stderr)}."
    )
