"""Real tiny trainings with one planted cause each, and their healthy twins, under grouptune and TRL.

Prints how often the doctor finds the cause, how often it warns of the twin, and whether its first advice helps.
Logs are kept in --cache, so a change to the doctor needs no new training. See docs/reference/findings.md.
"""

import argparse
import random
import re
import sys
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

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from diagnosed import conflicts

FIRST_TEST_SEED = 400  # the doctor was tuned on lower ones
SEEDS_PER_MODEL = 100  # each hundred has its own starting models
HELPS, HARMS = 0.02, 0.05  # the least changes of the score that count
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
    "GRPO, a reward that cannot fire": Cause("grpo", setting(broken_reward="correctness"), {"dead_reward"}),
    "GRPO, a reward that is always -2": Cause("grpo", setting(broken_reward="grader"), {"dead_reward"}),
    "GRPO, a reward that can be gamed": Cause("grpo", setting(effort_weight=1.0), {"proxy_wins"}),
    "GRPO, a cap that is too short": Cause(
        "grpo", setting(cap=7), {"truncation"}, lambda trial: replace(task_setting(is_wordy=True)(trial), cap=14)
    ),
    "GRPO, shuffled labels": Cause(
        "grpo", setting(has_shuffled_labels=True), {"proxy_wins", "ignores_input", "constant_answer", "reward_flat"}
    ),
    "GRPO, a task out of reach": Cause(
        "grpo", task_setting(skill=0.0), {"proxy_wins", "reward_flat", "dead_reward"}, task_setting(labels=KEYS)
    ),
    # grouptune's GRPO takes no other reference than the starting model.
    "GRPO, the wrong reference": Cause(
        "grpo", setting(has_wrong_reference=True), {"reference_mismatch"}, setting(beta=0.2), ("trl",)
    ),
    "DPO, the wrong reference": Cause("dpo", setting(has_wrong_reference=True), {"reference_mismatch"}),
    "DPO, rate x 100": Cause("dpo", scaled("rate", 100), {"divergence", "nonfinite", "logps_falling"}),
    "DPO, rate / 1,000": Cause("dpo", scaled("rate", 1e-3), {"loss_flat"}),
    "SFT, rate x 100": Cause("sft", scaled("rate", 100), {"divergence", "nonfinite"}),
    "SFT, rate / 1,000": Cause("sft", scaled("rate", 1e-3), {"loss_flat"}),
    # grouptune refuses rows that have no token to train on.
    "SFT, every token masked": Cause("sft", setting(has_masked_answers=True), {"no_gradient"}, trainers=("trl",)),
    "SFT, too many epochs": Cause("sft", setting(steps=120), {"overfitting"}, setting(rows=64, steps=16)),
}

# What a user does for each action. One that asks for a look changes nothing unless the fault is there.
REMEDIES: dict[str, Callable[[Trial], Trial]] = {
    "raise_cap": scaled("cap", 2),
    "raise_group": scaled("group", 2),
    "raise_batch": scaled("prompts", 2),
    "raise_steps": scaled("steps", 2),
    "raise_rows": scaled("rows", 2),
    "raise_temperature": scaled("temperature", 1.2),
    "raise_beta": lambda trial: replace(trial, beta=max(0.04, 2 * trial.beta)),
    "lower_beta": scaled("beta", 0.1),
    "lower_proxy": scaled("format_weight", 0.1),
    "drop_proxy": setting(effort_weight=0.0),
    "teach_task": task_setting(skill=Task.skill),
    "mend_reward": setting(broken_reward=""),
    "mend_reference": setting(has_wrong_reference=False),
    "check_labels": setting(has_shuffled_labels=False),
    "check_masks": setting(has_masked_answers=False),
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
    """The findings and the score."""
    folder, score = trained(trial, cache)
    return list(diagnose(read_log(folder)).findings), score


def problems(findings: list[Finding]) -> list[Finding]:
    return [found for found in findings if found.is_at_least("warning")]


def following(finding: Finding, trial: Trial) -> tuple[str, Trial]:
    """The first of the finding's actions that changes the trial, and the changed trial."""
    for action, sentence in finding.actions.items():
        factor = int(match[1]) if (match := re.search(r"(\d+) times", sentence)) else 3  # the far end of a range
        remedies = REMEDIES | {"raise_rate": scaled("rate", factor), "lower_rate": scaled("rate", 1 / factor)}
        remedies |= dict.fromkeys(("keep_best", "lower_steps"), setting(steps=max(1, finding.steps[0])))
        if action in remedies and (changed := remedies[action](trial)) != trial:
            return action, changed
    return "nothing", trial


@dataclass(frozen=True)
class Result:
    is_named_first: bool
    has_conflict: bool  # in the advice on any of the three runs
    is_twin_alarmed: bool
    score: float
    score_after: float
    twin_score: float

    @property
    def is_harmed(self) -> bool:
        return self.score < self.twin_score - HARMS

    @property
    def is_helped(self) -> bool:
        return self.score_after > self.score + HELPS


def run_pair(name: str, trainer: str, seed: int, cache: Path) -> Result:
    cause, twin = CAUSES[name], healthy(name, trainer, seed)
    planted = cause.plant(twin)
    (alarms, twin_score), (findings, score) = outcome(twin, cache), outcome(planted, cache)
    # The user knows nothing of the cause, and follows the first problem's advice once.
    first = problems(findings)[:1]
    action, advised = following(first[0], planted) if first else ("nothing", planted)
    left, score_after = outcome(advised, cache)
    before, after, of_twin = ([found.case for found in problems(own)] for own in (findings, left, alarms))
    story = f"{before} {score:.2f}, {action}: {after} {score_after:.2f}; twin {of_twin} {twin_score:.2f}"
    print(f"{name}, {trainer}, seed {seed}: {story}", flush=True)
    is_named, has_conflict = any(f.code in cause.codes for f in first), any(map(conflicts, (findings, left, alarms)))
    return Result(is_named, has_conflict, bool(of_twin), score, score_after, twin_score)


def table_row(name: str, results: list[Result]) -> str:
    harmed = [result for result in results if result.is_harmed]
    cells = [
        name,
        f"{sum(result.is_named_first for result in results)} of {len(results)}",
        f"{sum(result.is_helped for result in results)} of {len(results)}",
        f"{sum(result.is_helped for result in harmed)} of {len(harmed)}",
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
    print("\n| Cause | Named first | Helped | Helped, if harmed | Score | After advice | Twin |")
    print("| --- " * 7 + "|")
    results["All"] = list(chain(*results.values()))
    for name, own in results.items():
        print(table_row(name, own))
    print(f"Advice conflicts in {sum(result.has_conflict for result in results['All'])} cases.")
    print(f"{sum(result.is_twin_alarmed for result in results['All'])} twins got a warning.")


if __name__ == "__main__":
    main()
