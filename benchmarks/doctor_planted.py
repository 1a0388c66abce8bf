"""Real tiny trainings with one planted cause each, and their healthy twins, under grouptune and TRL.

Prints how often the doctor finds the cause, how often it warns of the twin, and whether its advice helps.
Logs are kept in --cache, so a change to the doctor needs no new training. See docs/reference/findings.md.
"""

import argparse
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean

from planted_task import KEYS, Task
from planted_training import Trial, trained

from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.findings import Finding
from grouptune.doctor.readers import read_log

FIRST_TEST_SEED = 200  # the doctor was tuned on lower ones
SEEDS_PER_MODEL = 100  # each hundred has its own starting models
ROUNDS = 3  # of following advice
TRAINERS = ("grouptune", "trl")


@dataclass(frozen=True)
class Cause:
    method: str
    plant: Callable[[Trial], Trial]
    codes: set[str]  # the findings that are right for it
    prepare: Callable[[Trial], Trial] = lambda trial: trial  # what the healthy twin needs too
    trainers: tuple[str, ...] = TRAINERS


def setting(**changes):
    return lambda trial: replace(trial, **changes)


def task_setting(**changes):
    return lambda trial: replace(trial, task=replace(trial.task, **changes))


def scaled(name, factor):
    return lambda trial: replace(trial, **{name: round(getattr(trial, name) * factor, 12)})


CAUSES = {
    "GRPO, rate x 100": Cause(
        "grpo", scaled("rate", 100), {"divergence", "entropy_collapse", "constant_answer", "no_signal", "nonfinite"}
    ),
    "GRPO, rate / 100": Cause("grpo", scaled("rate", 0.01), {"reward_flat"}),
    "GRPO, a reward that cannot fire": Cause("grpo", setting(has_broken_reward=True), {"dead_reward"}),
    "GRPO, a reward that can be gamed": Cause("grpo", setting(effort_weight=1.0), {"proxy_wins"}),
    "GRPO, a cap that is too short": Cause(
        "grpo", setting(cap=7), {"truncation"}, lambda trial: replace(task_setting(is_wordy=True)(trial), cap=14)
    ),
    "GRPO, shuffled labels": Cause(
        "grpo", setting(has_shuffled_labels=True), {"proxy_wins", "ignores_input", "constant_answer"}
    ),
    "GRPO, a task out of reach": Cause(
        "grpo", task_setting(skill=0.0), {"proxy_wins", "reward_flat", "dead_reward"}, task_setting(labels=KEYS)
    ),
    # grouptune's GRPO takes no other reference than the starting model.
    "GRPO, the wrong reference": Cause(
        "grpo", setting(has_wrong_reference=True), {"reference_mismatch"}, setting(beta=0.04), ("trl",)
    ),
    "DPO, the wrong reference": Cause("dpo", setting(has_wrong_reference=True), {"reference_mismatch"}),
    "SFT, rate x 100": Cause("sft", scaled("rate", 100), {"divergence", "nonfinite"}),
    "SFT, rate / 1,000": Cause("sft", scaled("rate", 1e-3), {"loss_flat"}),
    "SFT, too many epochs": Cause("sft", setting(steps=120), {"overfitting"}, setting(rows=64, steps=16)),
}

# What a user does on reading these words. Those that ask for a look change nothing unless the fault is there.
RATE = r"(optimizer\.)?learning_rate"
REMEDIES: dict[str, Callable[[Trial], Trial]] = {
    f"lower {RATE}": scaled("rate", 0.1),
    f"raise {RATE}": scaled("rate", 10),
    "raise (sampling.max_tokens|max_completion_length)": scaled("cap", 2),
    "lower its (weight|entry)": scaled("format_weight", 0.1),
    "raise (sampling.)?temperature or (sampling.group_size|num_generations)": scaled("group", 2),
    "run the function on one|right ones are paid|better ones score higher": setting(has_broken_reward=False),
    "gold answers belong to their rows": setting(has_shuffled_labels=False),
    "take the rising reward out": setting(effort_weight=0.0),
    "teach the task with sft": task_setting(skill=Task.skill),
    "merge the sft adapter|leave out (preference.reference|ref_model)": setting(has_wrong_reference=False),
}


def healthy(name: str, trainer: str, seed: int) -> Trial:
    """Ordinary settings, drawn anew for each cause, trainer and seed."""
    cause, rng = CAUSES[name], random.Random(f"{name} {trainer} {seed}")
    trial = Trial(
        trainer,
        cause.method,
        Task(seed // SEEDS_PER_MODEL),
        seed=rng.randrange(2**31),
        rate=rng.choice([2e-3, 3e-3, 4e-3]),
        steps=60,
        schedule=rng.choice(["constant", "linear", "cosine"]),
        log_every=rng.choice([1, 2]),
    )
    if cause.method == "grpo":
        trial = replace(
            trial,
            evaluates=rng.random() < 0.5,
            beta=rng.choice([0, 0, 0, 0.02]),
            format_weight=rng.choice([0.2, 0.5, 1]),
        )
    return cause.prepare(replace(trial, beta=0.5, steps=36) if cause.method == "dpo" else trial)


def outcome(trial: Trial, cache: Path) -> tuple[list[Finding], float]:
    """The warnings and errors, and the score."""
    folder, score = trained(trial, cache)
    return [found for found in diagnose(read_log(folder)).findings if found.is_at_least("warning")], score


def following(finding: Finding, trial: Trial) -> Trial:
    """The trial after the first thing in the finding's advice that changes it."""
    remedies = REMEDIES | {"lower (run.steps|max_steps)": setting(steps=max(1, finding.steps[0]))}
    advice = finding.advice.lower()
    asked = sorted((match.start(), words) for words in remedies if (match := re.search(words, advice)))
    changed = (remedies[words](trial) for _, words in asked)
    return next((other for other in changed if other != trial), trial)


@dataclass(frozen=True)
class Result:
    is_found: bool
    is_twin_alarmed: bool
    is_mended: bool  # the cause's findings are gone after the advice
    score: float
    score_after: float
    twin_score: float


def run_pair(name: str, trainer: str, seed: int, cache: Path) -> Result:
    cause, twin = CAUSES[name], healthy(name, trainer, seed)
    alarms, twin_score = outcome(twin, cache)
    trials = [cause.plant(twin)]
    outcomes = [outcome(trials[0], cache)]

    def is_named(findings: list[Finding]) -> bool:
        return any(found.code in cause.codes for found in findings)

    # The user knows nothing of the cause, and follows the first finding for as long as there is one.
    while (
        outcomes[-1][0] and len(trials) <= ROUNDS and (trial := following(outcomes[-1][0][0], trials[-1])) not in trials
    ):
        trials.append(trial)
        outcomes.append(outcome(trial, cache))
    (first, score), (last, score_after) = outcomes[0], outcomes[-1]
    story = " -> ".join(f"{[found.code for found in findings]} {value:.2f}" for findings, value in outcomes)
    print(f"{name}, {trainer}, seed {seed}: {story}; twin {[found.code for found in alarms]} {twin_score:.2f}")
    return Result(is_named(first), bool(alarms), is_named(first) and not is_named(last), score, score_after, twin_score)


def table_row(name: str, results: list[Result]) -> str:
    found = [result for result in results if result.is_found]
    cells = [
        name,
        f"{len(found)} of {len(results)}",
        f"{sum(result.is_twin_alarmed for result in results)} of {len(results)}",
        f"{sum(result.is_mended for result in found)} of {len(found)}",
        f"{sum(result.score_after > result.score for result in found)} of {len(found)}",
        *(f"{fmean(getattr(r, score) for r in results):.2f}" for score in ("score", "score_after", "twin_score")),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[FIRST_TEST_SEED + n for n in (0, 1, 100, 101)])
    parser.add_argument("--only", default="", help="a pattern for the causes to run")
    parser.add_argument("--cache", type=Path, default=Path("runs/planted"))
    options = parser.parse_args()

    results: dict[str, list[Result]] = {name: [] for name in CAUSES if re.search(options.only, name)}
    for seed in options.seeds:
        for name in results:
            results[name] += [run_pair(name, trainer, seed, options.cache) for trainer in CAUSES[name].trainers]
    print("\n| Cause | Found | Twins alarmed | Finding gone | Score rose | Score | After advice | Twin |")
    print("| --- " * 8 + "|")
    results["All"] = list(chain(*results.values()))
    for name, own in results.items():
        print(table_row(name, own))


if __name__ == "__main__":
    main()
