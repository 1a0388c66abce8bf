"""Stuck against solved: the doctor must not reassure without evidence of a reward's level."""

import math

import numpy as np
import pytest
from written_runs import write_run

from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.levels import BUILT_IN, task_levels
from grouptune.doctor.log import RunLog
from grouptune.doctor.readers import read_log
from grouptune.doctor.settings import KnownSettings
from grouptune.report.wording import remarks, verdict
from grouptune.rewards import registry

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PROMPTS, GROUP = 8, 8


def ramp(first, last, steps=200, over=25):
    return np.interp(np.arange(steps), [0, over], [first, last])


def passes(chance, seed=0, by_prompt=False):
    """[steps, prompts, answers] of 0 and 1. With `by_prompt`, a group agrees once the chance has stopped moving."""
    draws = np.random.default_rng(seed).random((len(chance), PROMPTS, GROUP))
    if by_prompt:
        draws[chance == chance[-1]] = draws[chance == chance[-1]][..., :1]
    return (draws < chance[:, None, None]).astype(float)


def rows_of(rewards, every=1, is_old=False):
    """As TRL logs these answers' rewards. Its early versions have no ties, and no spread of each function."""
    total = sum(rewards.values())
    columns = {"reward": total.mean((1, 2)), "reward_std": total.std(2, ddof=1).mean(1)}
    if is_old:
        columns |= {f"rewards/{name}": values.mean((1, 2)) for name, values in rewards.items()}
    else:
        columns["frac_reward_zero_std"] = (np.ptp(total, axis=2) == 0).mean(1)
        columns |= {f"rewards/{name}/mean": values.mean((1, 2)) for name, values in rewards.items()}
        columns |= {f"rewards/{name}/std": values.std((1, 2), ddof=1) for name, values in rewards.items()}
    return [
        {"step": end, **{name: values[end - every : end].mean() for name, values in columns.items()}}
        for end in range(every, len(total) + 1, every)
    ]


def log_of(rows, **settings):
    return RunLog.from_state({"log_history": rows}, "run", settings=KnownSettings(**settings))


def found_in(rows, **settings):
    return {found.code: found for found in diagnose(log_of(rows, **settings)).findings}


def all_words(findings):
    return " ".join(f"{found.title} {found.cause} {found.advice}" for found in findings.values())


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(("steps", "every"), [(60, 1), (80, 5), (500, 1), (500, 25)])
@pytest.mark.parametrize(("first", "last"), [(0.015, 0.015), (0.005, 0.02)])
def test_a_task_near_one_percent_is_told_behind_a_format_that_reaches_its_top(first, last, steps, every, is_old):
    rewards = {
        "accuracy": passes(ramp(first, last, steps, over=steps)),
        "format": passes(ramp(0.1, 0.99, steps, over=steps // 3), seed=1),
    }
    found = found_in(rows_of(rewards, every, is_old))
    assert (found["proxy_wins"].title, found["proxy_wins"].severity) == ("The task was never learned", "warning")
    assert "saturated" not in found
    assert "has learned" not in all_words(found)


def test_a_task_that_takes_off_late_and_a_rare_bonus_are_not_unlearned():
    form, late = passes(ramp(0.1, 0.99), seed=1), np.r_[np.full(170, 0.002), np.linspace(0.002, 0.08, 30)]
    assert "proxy_wins" not in found_in(rows_of({"accuracy": passes(late), "format": form}))
    rewards = {"grader": passes(ramp(0.2, 0.7, over=200)), "bonus": passes(ramp(0.03, 0.03), seed=2), "format": form}
    assert found_in(rows_of(rewards)) == {}


STUCK = {
    "the task's own reward is lost": lambda: {
        "accuracy": passes(ramp(0.05, 0)),
        "format": passes(ramp(0.1, 1), seed=1),
    },
    "one function gives partial credit": lambda: {
        "score": np.maximum(passes(ramp(0.04, 0)), 0.1 * passes(ramp(0.1, 1), seed=1))
    },
    "one answer is right for a quarter of the prompts": lambda: {
        "grader": passes(ramp(0.05, 0.25), by_prompt=True),
        "format": passes(ramp(0.1, 1), seed=1),
    },
}


@pytest.mark.parametrize("case", STUCK)
def test_groups_that_tie_at_a_low_reward_are_not_called_learned(case):
    found = found_in(rows_of(STUCK[case]()))
    assert "saturated" not in found
    assert "has learned" not in all_words(found)
    assert any(finding.severity != "info" for finding in found.values())


def test_stuck_says_how_far_below_the_top_the_run_is():
    rewards = STUCK["one answer is right for a quarter of the prompts"]()
    found = found_in(rows_of(rewards))["no_signal"]
    assert (found.title, found.severity) == ("Stuck at a low reward", "warning")
    assert f"grader ends at {rewards['grader'][-30:].mean():.3g} of a possible 1" in found.evidence


@pytest.mark.parametrize(
    ("name", "factor", "offset", "title"),
    [
        ("grader", 1, 0, "Learning ended long before the run did"),
        ("correctness", 2, 0, "Learning ended long before the run did"),
        ("grader", 0.1, 0, "cannot tell whether this is the top"),  # it may be partial credit
        ("grader", 2, -1, "cannot tell whether this is the top"),
    ],
)
def test_learned_is_said_only_with_evidence_of_the_top(name, factor, offset, title):
    found = found_in(rows_of({name: factor * passes(ramp(0.6, 1)) + offset}))
    assert title in found["saturated"].title
    assert ("has learned" in all_words(found)) == title.startswith("Learning")


@pytest.mark.parametrize("mark", [0.3, 1, 2, 10])
def test_the_top_of_a_pass_or_fail_reward_is_read_from_its_spread(mark):
    [level] = task_levels(log_of(rows_of({"grader": mark * passes(ramp(0.02, 0.1))})))
    assert level.top == pytest.approx(mark, rel=0.05)
    graded = np.random.default_rng(0).uniform(0.6, 1, (200, PROMPTS, GROUP)) * mark
    assert task_levels(log_of(rows_of({"grader": graded})))[0].standing == "unknown"


def test_a_built_in_reward_has_its_known_top_under_any_name(tmp_path):
    rows = rows_of({"style": 0.2 * passes(ramp(0.1, 1))})
    run = write_run(tmp_path / "run", rows, {"rewards.0.use": "iou", "rewards.0.name": "style"})
    diagnosis = diagnose(read_log(run))
    assert verdict(diagnosis)[0] == "Stuck at a low reward"
    assert "style ends at 0.2 of a possible 1." in diagnosis.findings[0].evidence
    assert registry.BUILT_IN.keys() <= BUILT_IN.keys()


def test_a_reward_that_rises_at_the_cost_of_the_task_is_gamed():
    rewards = {"accuracy": passes(ramp(0.4, 0.02)), "effort": 5 * passes(ramp(0.1, 0.95), seed=1)}
    rows = [row | {"completions/clipped_ratio": min(1, row["step"] / 25)} for row in rows_of(rewards)]
    found = found_in(rows)
    assert found["proxy_wins"].title == "A reward is being gamed"
    assert "truncation" not in found  # a higher cap would only pay more


def test_a_reward_that_starts_at_its_top_is_not_told_to_raise_the_rate():
    found = found_in(rows_of({"accuracy": passes(ramp(0.97, 0.97))}))
    assert "learning_rate" not in all_words(found)
    assert "harder prompts" in found["reward_flat"].advice


@pytest.mark.parametrize("value", [None, math.nan])
@pytest.mark.parametrize("loss", [0.0, math.nan])
def test_a_reward_without_scores_is_not_blamed_on_fp16(value, loss):
    rows = [{"step": n, "reward": value, "loss": loss, "frac_reward_zero_std": 1} for n in range(1, 41)]
    found = found_in(rows)
    assert (list(found), found["nonfinite"].title) == (["nonfinite"], "The rewards give no score")
    assert "fp16" not in all_words(found)
    beside_another = [row | {"rewards/judge/mean": value} for row in rows_of({"accuracy": passes(ramp(0.2, 0.6))})]
    assert "judge has no score in any of 200" in found_in(beside_another)["reward_errors"].evidence


@pytest.mark.parametrize(("dtype", "is_suspect"), [("float16", True), ("auto", True), ("float32", False)])
def test_fp16_is_suspected_only_where_it_may_be_in_use(dtype, is_suspect):
    rows = [{"step": n, "loss": 1 / n if n < 30 else math.nan} for n in range(1, 41)]
    assert ("fp16" in found_in(rows, dtype=dtype)["nonfinite"].advice) == is_suspect


@pytest.mark.parametrize(
    ("rows", "every", "lacks", "advice"),
    [
        (12, 1, "12 of the 30 steps", "Train for longer."),
        (4, 50, "4 of the 10 training rows", "Lower logging_steps."),
        (4, 2, "4 of the 10 training rows and 8 of the 30 steps", "Train for longer."),
    ],
)
def test_too_short_names_only_what_is_lacking(rows, every, lacks, advice):
    found = found_in([{"step": every * n, "loss": 1 / n} for n in range(1, rows + 1)])["too_short"]
    assert (found.evidence, found.advice) == (f"The log has {lacks} that a trend needs.", advice)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ({"eval_reward": 0.92, "eval_reward_stderr": 0.03}, ("Held-out reward rose from 0.36 to 0.92", "healthy")),
        ({"eval_reward": 0.5, "eval_reward_stderr": 0.05}, ("Too short to judge", "info")),
        ({"eval_reward": 0.1, "eval_reward_stderr": 0.03}, ("The reward rises, but not on the task", "warning")),
    ],
)
def test_a_short_run_leads_with_a_clear_held_out_gain(last, expected):
    rows = [{"step": 0, "eval_reward": 0.36, "eval_reward_stderr": 0.05}, {"step": 30, **last}]
    diagnosis = diagnose(log_of(rows + rows_of({"grader": passes(ramp(0.3, 0.9, 30))}, every=5)))
    assert verdict(diagnosis) == expected


def test_a_held_out_gain_in_form_alone_does_not_lead():
    rows = rows_of({"accuracy": passes(ramp(0.2, 0.2, 20)), "format": passes(ramp(0.1, 1, 20), seed=1)})
    for step, form in ((0, 0.1), (20, 1)):
        held_out = {"reward": 0.2 + form, "rewards/accuracy/mean": 0.2, "rewards/format/mean": form}
        rows.append({"step": step, **{f"eval_{name}": value for name, value in held_out.items()}})
    diagnosis = diagnose(log_of(rows))
    assert verdict(diagnosis)[0] == "Too short to judge"
    assert any(remark.startswith("accuracy ends at 0.") for remark in remarks(diagnosis))


@pytest.mark.parametrize(("first", "has_reference", "is_wrong"), [(0, True, False), (2, True, True), (0, False, False)])
def test_preference_rewards_must_start_at_zero_if_there_is_a_reference(first, has_reference, is_wrong):
    logps = np.linspace(-40, -30, 40)
    rewards = first + 0.1 * (logps + 40 * has_reference)  # without one, as in ORPO, it is beta x the log-prob
    rows = [{"step": n + 1, "rewards/chosen": rewards[n], "logps/chosen": logps[n]} for n in range(40)]
    assert ("reference_mismatch" in found_in(rows)) == is_wrong


def test_a_wrong_reference_is_found_in_a_log_that_lacks_step_one():
    logps = np.linspace(-40, -30, 40)

    def is_found(rewards):
        rows = [{"step": 10 * n + 10, "rewards/chosen": rewards[n], "logps/chosen": logps[n]} for n in range(40)]
        return "reference_mismatch" in found_in(rows)

    assert is_found(np.linspace(9, 10, 40))
    assert not is_found(3 - 3 * 0.5 ** np.arange(1, 41))  # learned quickly


WRECKED = [0.6, *(1.3 + 15 * 0.8 ** np.arange(59))]


@pytest.mark.parametrize(
    ("losses", "held_out", "has_diverged"),
    [
        (WRECKED, [], True),
        ([0.6, *(0.4 + 15 * 0.8 ** np.arange(59))], [], True),
        (WRECKED[1:], [0.6, 1.3], True),
        (WRECKED[1:], [18, 1.3], False),
        ([0.2, *np.linspace(1.3, 1, 59)], [], False),  # an easy first batch
        (np.linspace(3, 2.5, 60), [1, 1.01], False),  # harder training rows
    ],
)
def test_first_updates_that_wreck_the_model_are_not_taken_for_a_falling_loss(losses, held_out, has_diverged):
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    rows += [{"step": step, "eval_loss": loss} for step, loss in zip((0, 60), held_out, strict=False)]
    assert ("divergence" in found_in(rows)) == has_diverged


def test_a_sudden_collapse_is_told_in_place_of_the_faults_that_it_causes():
    rows = rows_of({"accuracy": passes(ramp(0.2, 0.2), by_prompt=True)})
    rows = [
        row | {"entropy": 0.9 if n < 2 else 0.001, "completions/clipped_ratio": n > 15} for n, row in enumerate(rows)
    ]
    [found] = diagnose(log_of(rows)).findings
    assert (found.code, found.advice) == ("entropy_collapse", "Lower learning_rate 10 times. Start again.")
    assert "truncation" in [effect.code for effect in found.effects]


def with_cut_off(rewards, is_cut):
    return [row | {"completions/clipped_ratio": float(is_cut(row["step"]))} for row in rows_of({"accuracy": rewards})]


def test_answers_that_stop_ending_are_blamed_on_the_updates_and_not_the_cap():
    rows = with_cut_off(passes(ramp(0.3, 0.2, over=2)), lambda step: step > 2)
    assert diagnose(log_of(rows)).findings[0].code == "divergence"


def test_a_cap_that_leaves_no_signal_is_told_before_the_dead_reward():
    rows = with_cut_off(passes(ramp(0, 0)), lambda _: True)
    assert [found.code for found in diagnose(log_of(rows)).findings[:2]] == ["truncation", "dead_reward"]


@pytest.mark.parametrize(("until", "severity"), [(10, "info"), (80, "warning")])
def test_a_cap_that_the_model_learned_to_fit_is_told(until, severity):
    found = found_in(with_cut_off(passes(ramp(0.1, 0.7, over=200)), lambda step: step <= until))["truncation"]
    assert (found.severity, found.steps) == (severity, (1, until))


def test_a_short_run_that_made_the_model_worse_says_so():
    rows = [{"step": step, "eval_reward": score, "eval_reward_stderr": 0.03} for step, score in ((0, 0.65), (8, 0.37))]
    diagnosis = diagnose(log_of(rows + rows_of({"grader": passes(ramp(0.6, 0.4, 8))})))
    assert verdict(diagnosis)[0] == "Training made the model worse"


def test_a_rise_that_leaves_held_out_rows_as_they_were_does_not_reassure():
    rows = [{"step": step, "eval_reward": 0.65, "eval_reward_stderr": 0.03} for step in (0, 40)]
    diagnosis = diagnose(log_of(rows + rows_of({"accuracy": passes(ramp(0.4, 0.7, 40, over=40))})))
    assert verdict(diagnosis) == ("No fault found, but no gain on held-out rows", "info")


def test_early_kl_in_a_recipes_run_is_not_blamed_on_the_reference():
    state = {"log_history": [{"step": 2 * n, "reward": 0.1, "kl": 3.0} for n in range(1, 9)]}
    for dialect, is_blamed in (("trl", True), ("recipe", False)):
        codes = {found.code for found in diagnose(RunLog.from_state(state, "run", dialect)).findings}
        assert ("reference_mismatch" in codes) == is_blamed
