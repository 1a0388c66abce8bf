"""Checks that the model uses its input, from the baselines of the last evaluation."""

from grouptune.core.baselines import LOSS, MIN_ROWS, Comparison
from grouptune.doctor.advice import diagnosis, finding
from grouptune.doctor.findings import Finding, figure
from grouptune.doctor.readers.baselines import final_comparisons
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.doctor.statistics import Estimate

# A gain that would show the input to matter, as a share of `Comparison.scale`.
WORTHWHILE_REWARD, WORTHWHILE_LOSS = 1 / 3, 0.05
NEGLIGIBLE = 0.1  # of that: a smaller gain counts as none, however significant
WORDING = {
    "shuffled_prompts": "with the prompts shuffled among the rows",
    "shuffled_images": "with the images shuffled among the rows",
    "constant_answer": "for one constant answer",
}


@diagnosis(
    "No better than a model that ignores its input",
    rank=87,
    explains=("saturated",),
    usual=(
        "The model has learned what answers look like and which are common, but not how they follow from the input. "
        "Or the score does not need the input.",
        "Check that the prompt holds the input, and that the gold answers belong to their rows. Then {balance}, train "
        "for longer, or teach the task with SFT first.",
    ),
    images=(
        "The model answers from the text and from what is usual, and does not use the picture.",
        "Check that the gold answers belong to their pictures. Then train for longer, on more pictures or with SFT "
        "first, or {tower}.",
    ),
    weak=(
        "The answers do follow the input, but are too often wrong to beat the commonest one.",
        "Train for longer. If rare labels matter most, judge by the recall of each label instead.",
    ),
)
def ignores_input(log: RunLog) -> Finding | None:
    by_baseline: dict[str, dict[str, Comparison]] = {}
    for (measure, baseline), comparison in final_comparisons(log).items():
        if comparison.rows >= MIN_ROWS:
            by_baseline.setdefault(baseline, {})[measure] = comparison
    # One measure that gains is enough to show that the input is used.
    unbeaten = {
        baseline: by_baseline[baseline]
        for baseline in WORDING
        if baseline in by_baseline and not any(_gains(*item) for item in by_baseline[baseline].items())
    }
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
