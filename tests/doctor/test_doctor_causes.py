"""The one cause comes first, with only the advice that can help."""

import math

import numpy as np
import pytest
from diagnosed import conflicts, rows_of

from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.live import Watch
from grouptune.doctor.log import RunLog
from grouptune.report.wording import verdict

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
lengths = pytest.mark.parametrize(("rows", "every"), [(20, 1), (120, 1), (12, 10), (60, 50)])
TIES, CUT = "frac_reward_zero_std", "completions/clipped_ratio"


def noisy(mean, rows, deviation=0.03, seed=0):
    return mean + np.random.default_rng(seed).normal(0, deviation, rows)


def held_out(name, values, every, first=0, **more):
    return [{"step": first + every * n, f"eval_{name}": value, **more} for n, value in enumerate(values)]


def diagnosis(rows):
    found = diagnose(RunLog.from_state({"log_history": rows}, "run"))
    assert not conflicts(found.findings)
    return found


def problems(rows):
    return [found for found in diagnosis(rows).findings if found.is_at_least("warning")]


def advice(rows):
    return " ".join(found.advice for found in diagnosis(rows).findings)


def told_live(rows):
    rows, watch = sorted(rows, key=lambda row: row["step"]), Watch()
    states = ({"log_history": rows[:n], "global_step": rows[n - 1]["step"]} for n in range(1, len(rows) + 1))
    return [found for state in states for found in watch.new_findings(state | {"max_steps": rows[-1]["step"]})]


NO_GRADIENT = {
    "DPO": lambda n: {"loss": np.full(n, 0.6931), "grad_norm": 0, "rewards/margins": 0, "rewards/chosen": 0},
    "KTO": lambda n: {"loss": np.full(n, 0.5), "grad_norm": 0, "rewards/chosen": 0, "kl": 0},
    "SFT, masked": lambda n: {"loss": np.zeros(n), "grad_norm": 0},
    "SFT, nearly all masked": lambda n: {"loss": 2.0 * (np.arange(n) == 7), "grad_norm": np.arange(n) == 7},
    "SFT, frozen": lambda n: {"loss": noisy(2, n), "grad_norm": 0},
    "SFT without a norm": lambda n: {"loss": np.zeros(n)},
    "SFT, frozen after some steps": lambda n: {"loss": noisy(2, n), "grad_norm": np.arange(n) < n / 5},
    "GRPO": lambda n: {"reward": noisy(0.4, n), "reward_std": 0.4, "loss": 0, "grad_norm": 0},
}


@lengths
@pytest.mark.parametrize("case", NO_GRADIENT)
def test_a_gradient_of_zero_is_not_blamed_on_the_rate(case, rows, every):
    log = rows_of(NO_GRADIENT[case](rows) | {"learning_rate": 1e-5}, every)
    [found] = diagnosis(log).findings
    assert (found.code, found.severity) == ("no_gradient", "error")
    assert ("trainable" in found.cause, "masked" in found.cause, "rate" in found.advice) == (True, True, False)


@pytest.mark.parametrize("losses", [[0], [0.6931, 0.6931]])
def test_a_telling_loss_needs_few_rows_and_explains_an_empty_evaluation(losses):
    [found] = problems(rows_of({"loss": np.array(losses), "grad_norm": 0}, 50) + held_out("loss", [math.nan], 1, 50))
    assert found.code == "no_gradient"


@pytest.mark.parametrize("others", [{}, {"rewards/chosen": 0}, {"learning_rate": 1e-6}])
def test_a_dpo_loss_that_never_changes_shows_it_without_a_norm(others):
    [found] = problems(rows_of({"loss": np.full(40, 0.6931)} | others, 10))
    assert found.code == "no_gradient"


@pytest.mark.parametrize(("losses", "codes"), [([2, 2.02, 1.99], ["no_gradient"]), ([2, 1.6, 1.5], [])])
def test_three_rows_of_many_steps_show_a_gradient_of_zero(losses, codes):
    assert [found.code for found in problems(rows_of({"loss": np.array(losses), "grad_norm": 0}, 500))] == codes


def test_answers_that_are_all_cut_off_and_masked_leave_no_gradient():
    rows = rows_of({"reward": noisy(0.4, 40), TIES: 0.2, "grad_norm": 0, CUT: 1})
    [found] = problems([row | {"kl": math.nan} for row in rows])
    assert (found.code, found.advice.startswith("Raise max_completion_length")) == ("no_gradient", True)


@pytest.mark.parametrize(
    "columns",
    [
        {"loss": noisy(np.linspace(2, 1, 40), 40)},  # the trainer does not measure the norm
        {"reward": noisy(np.linspace(0.2, 0.8, 40), 40), "reward_std": 0.3},
        {"reward": np.arange(40) % 2, TIES: 1},
        {"loss": noisy(2, 8), "learning_rate": 0},  # fp16 is searching for its loss scale
    ],
)
def test_a_norm_of_zero_with_another_reason_is_no_missing_gradient(columns):
    assert "no_gradient" not in [found.code for found in problems(rows_of(columns | {"grad_norm": 0}))]


@lengths
@pytest.mark.parametrize("ties", [0.85, 0.97])
@pytest.mark.parametrize("name", ["accuracy", "score"])
def test_groups_that_nearly_all_tie_are_the_only_problem(name, ties, rows, every):
    reward = noisy(0.3, rows)
    columns = {"reward": reward, f"rewards/{name}/mean": reward, "reward_std": 0.05, TIES: noisy(ties, rows, 0.01)}
    log = rows_of(columns, every)
    assert [found.code for found in problems(log)] == ["no_signal"]
    assert "learning_rate" not in advice(log)


@pytest.mark.parametrize(("rows", "ties"), [(150, 0.68), (60, 0.76)])
def test_a_flat_reward_beside_many_ties_is_told_without_a_higher_rate(rows, ties):
    log = rows_of({"reward": noisy(0.3, rows), "reward_std": 0.2, TIES: noisy(ties, rows)})
    assert [found.code for found in problems(log)] == ["no_signal", "reward_flat"]
    assert "learning_rate" not in advice(log)


@lengths
@pytest.mark.parametrize("score", [-2, -0.1, 0.1, 1, 30])
@pytest.mark.parametrize("name", ["reward", "objective/scores", "rewards/judge/mean", "rewards/accuracy"])
def test_a_reward_at_any_constant_is_dead(name, score, rows, every):
    constant = np.float32(score) * (1 + 1e-7 * (np.arange(rows) % 2))
    total = {} if name == "objective/scores" else {"reward": constant, "reward_std": 0}
    log = rows_of({name: constant} | total, every)
    assert problems(log)[0].title == "A reward gives every answer the same score"
    assert not {"learning_rate", "temperature", "num_generations"} & set(advice(log).replace(".", "").split())


@pytest.mark.parametrize(
    ("name", "values", "spread", "is_dead"),
    [
        ("format", -2, 0, True),
        ("length_penalty", -1, 0, True),
        ("judge", 0.5, 0, True),
        ("judge", np.where(np.arange(120) == 50, -1.9, -2), 0.5 * (np.arange(120) == 50), True),
        ("judge", np.where(np.arange(120) == 50, 0.9, 1), 0.3 * (np.arange(120) == 50), False),  # nearly always right
        ("judge", np.where(np.arange(120) == 0, -1.9, -2), 0.5 * (np.arange(120) == 0), True),
        ("judge", 0.5, 0.3, False),  # ranks within a group have a constant mean
        ("judge", np.maximum(-2, np.arange(120) / 10 - 12), 0, False),  # it takes off
        ("format", 0.5, 0, False),
    ],
)
def test_one_constant_reward_is_found_beside_a_live_one(name, values, spread, is_dead):
    task = noisy(np.linspace(0.2, 0.8, 120), 120)
    columns = {"reward": task + values, "rewards/task/mean": task}
    columns |= {f"rewards/{name}/mean": values, f"rewards/{name}/std": spread}
    assert ("dead_reward" in [found.code for found in problems(rows_of(columns))]) == is_dead


@pytest.mark.parametrize("rows", [1, 3, 60])
@pytest.mark.parametrize("value", [math.nan, math.inf, None])
@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("kl", {"reward": 0.3, "reward_std": 0.2, "loss": 0}),
        ("objective/kl", {"policy/entropy_avg": 1}),
        ("loss", {}),
        ("grad_norm", {"loss": 0}),
    ],
)
def test_nan_from_step_one_is_blamed_on_the_set_up(name, others, value, rows):
    log = [{"step": step, name: value, **others} for step in range(1, rows + 1)]
    [found] = diagnosis(log).findings
    assert (found.code, found.severity, "set-up" in found.cause) == ("nonfinite", "error", True)
    assert ("checkpoint" in found.advice, "learning_rate" in found.advice) == (False, False)


@pytest.mark.parametrize("rows", [6, 60])
def test_a_first_gradient_that_is_nan_is_the_cause_of_the_nan_that_follows(rows):
    log = [
        {"step": step, "reward": 0.4 + step % 3 / 9, "grad_norm": math.nan, "kl": math.nan if step > 1 else 0.0}
        for step in range(1, rows + 1)
    ]
    assert [found.case for found in problems(log)] == ["nonfinite/from_the_start"]


@pytest.mark.parametrize("others", [{}, {"reward_std": 0.3 * (np.arange(40) < 2)}])
def test_a_reward_that_the_first_updates_ruined_is_not_taken_for_one_that_cannot_fire(others):
    [found] = problems(rows_of({"reward": np.array([0.5, 0.45] + [0] * 38)} | others))
    assert (found.case, list(found.actions)) == ("divergence/at_once", ["lower_rate", "restart_run"])


def test_steps_that_fp16_skipped_at_first_do_not_blame_a_later_overflow_on_the_set_up():
    log = [{"step": n, "loss": 1 + 1 / n, "grad_norm": 1.0 if 3 < n < 40 else math.nan} for n in range(1, 100)]
    assert [(found.case, found.steps) for found in problems(log)] == [("nonfinite", (40, 99))]


@pytest.mark.parametrize(("first", "every", "goes_back"), [(3, 1, False), (1, 50, False), (40, 10, True)])
def test_only_a_run_that_began_well_is_sent_back_to_a_checkpoint(first, every, goes_back):
    log = [{"step": every * n, "loss": 1 + 1 / n if n < first else math.nan} for n in range(1, 50)]
    assert ("checkpoint" in advice(log)) == goes_back
    assert ("checkpoint from before step 400" in advice(log)) == goes_back


@pytest.mark.parametrize("evaluations", [6, 20, 50])
@pytest.mark.parametrize("losses", [[], [2.0], [2, 1.9, 1.8, 1.7, 1.6], [2, 2.1, 2, 2.2, 2.1], [9, 1.5, 2, 2.4, 3]])
@pytest.mark.parametrize("best", [0, 0.3])
def test_evaluations_that_get_much_worse_are_enough_to_show_divergence(best, losses, evaluations):
    worse = np.interp(np.linspace(0, 1, evaluations), [-0.01, best, 1], [2.4, 2, 6.5])
    log = [{"step": 100 * n, "loss": loss} for n, loss in enumerate(losses, 1)]
    found = diagnosis(log + held_out("loss", worse, 500 // evaluations, first=500 // evaluations))
    assert verdict(found)[0] == "Training diverged"
    assert len(found.findings) == 1


@pytest.mark.parametrize("scale", [0.01, 1, 50])
@pytest.mark.parametrize("shape", [np.linspace(0.6, 0.1, 20), np.r_[np.linspace(0.3, 0.6, 10), np.full(10, 0.1)]])
def test_a_held_out_reward_that_collapses_needs_no_standard_error(shape, scale):
    log = rows_of({"reward": scale * noisy(0.4, 5), "reward_std": 0.3 * scale}, 100)
    [found] = diagnosis(log + held_out("reward", scale * noisy(shape, 20, 0.02), 25)).findings
    assert found.code == "divergence"


def test_five_rows_whose_loss_has_doubled_show_divergence():
    assert problems(rows_of({"loss": np.array([1.5, 1.2, 2.5, 6, 7])}, 100))[0].code == "divergence"


@pytest.mark.parametrize(
    ("losses", "more", "is_overfitting"),
    [
        ([0.2, 0.01, 0.0028, 0.0031], {"eval_accuracy": 1}, False),
        ([0.0028, 0.0031], {}, False),
        ([0.2, 0.004, 0.0012, 0.0019, 0.003], {}, False),
        ([0.2, 0.04, 0.02, 0.03, 0.035], {"eval_mean_token_accuracy": 0.995}, False),
        ([0.2, 0.04, 0.02, 0.03, 0.035], {"eval_accuracy": 99.5}, False),
        ([0.5, 0.4, 0.35, 0.45, 0.5], {"eval_accuracy": 0.85}, True),
    ],
)
def test_the_last_digits_of_a_solved_task_are_no_memorising(losses, more, is_overfitting):
    log = rows_of({"loss": 0.7 * np.exp(-np.arange(50) / 8)}, 10)
    log += held_out("loss", losses, 100, first=600 - 100 * len(losses), **more)
    assert [found.code for found in diagnosis(log).findings] == ["overfitting"] * is_overfitting


@lengths
@pytest.mark.parametrize("cut", [{CUT: 1}, {CUT: 0.97}, {"completion_length": 64}])
@pytest.mark.parametrize(("first", "last"), [(0.2, 0.9), (-3, 4)])
def test_a_strong_gain_leads_although_all_answers_run_to_the_cap(first, last, cut, rows, every):
    reward = first + (last - first) * noisy(np.linspace(0, 1, rows), rows)
    columns = {"reward": reward, "rewards/sentiment/mean": reward, "reward_std": 0.3 * (last - first)}
    headline, tone = verdict(diagnosis(rows_of(columns | cut, every)))
    assert (headline.startswith("sentiment rose from"), tone) == (True, "healthy")


def test_a_gain_in_format_alone_does_not_excuse_the_cap():
    form = noisy(np.linspace(0, 1, 60), 60)
    columns = {"reward": form + 0.2, "rewards/format/mean": form, "rewards/accuracy/mean": noisy(0.2, 60), CUT: 1}
    assert problems(rows_of(columns))[0].code == "truncation"


@pytest.mark.parametrize(
    ("rows", "value", "expected"),
    [
        ([], 0, []),
        ([60], 90, [("spike", "info")]),
        ([60, 61, 90], 900, [("spike", "info")]),
        ([60], -200, [("spike", "info")]),
        (range(117, 120), 300, [("divergence", "error")]),
        (range(60, 70), 120, [("divergence", "warning")]),
        (range(60, 120), 120, [("divergence", "error")]),
        (range(60, 120), -300, [("divergence", "error")]),
        (range(120), 60, [("reference_mismatch", "error")]),
    ],
)
def test_the_kl_of_ppo_is_read(rows, value, expected):
    kl = np.linspace(1, 18, 120) * np.exp(noisy(0, 120, 0.2))
    kl[list(rows)] = value
    found = diagnosis(rows_of({"objective/scores": noisy(np.linspace(1, 8, 120), 120, 0.5), "objective/kl": kl}))
    assert [(own.code, own.severity) for own in found.findings] == expected
    assert all("objective/kl" in own.evidence for own in found.findings)
    assert "kl" not in found.unjudged


def tutorial(reward, entropy, ties, last, **columns):
    columns |= {"reward": reward, "rewards/accuracy/mean": reward, "entropy": entropy, TIES: ties}
    return rows_of(columns | {"reward_std": 0.2}) + held_out("reward", [0.675, last], 30, eval_reward_stderr=0.03)


@pytest.mark.parametrize("seed", range(6))
def test_a_short_run_that_grows_certain_as_it_gains_gets_no_warning(seed):
    ties = np.random.default_rng(seed).binomial(8, np.interp(np.arange(30), [0, 15], [0.4, 0.85])) / 8
    entropy = (0.015 + 0.075 * 0.7 ** np.arange(30)) * np.exp(noisy(0, 30, 0.25, seed))
    log = tutorial(noisy(np.linspace(0.65, 0.8, 30), 30, 0.06, seed), entropy, ties, 0.825)
    assert told_live(log) == []
    assert "learning_rate" not in advice(log)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("first_ties", [0.77, 0.55])
def test_a_slow_gain_among_many_ties_is_not_stuck(first_ties, seed):
    rng, steps = np.random.default_rng(seed), np.arange(60)
    reward = noisy(0.07 + steps / 1000, 60, 0.04, seed).clip(0)
    ties = rng.binomial(16, np.interp(steps, [0, 12], [first_ties, 0.78])) / 16
    log = rows_of({"reward": reward, "rewards/accuracy/mean": reward, "reward_std": 0.3, TIES: ties})
    log += held_out("reward", [0.10, 0.13, 0.19, 0.22], 20, eval_reward_stderr=0.03)
    assert verdict(diagnosis(log))[0] == "Learning slowly, on rows that are mostly too hard"
    for findings in (told_live(log), diagnosis(log).findings):
        assert not {"lower_rate", "restart_run"} & {action for found in findings for action in found.actions}


STEPS = np.arange(1, 31)
WRECKS = {
    "never stops": (0.6 * (STEPS == 1), 0.7 - 0.6 * 0.7 ** (STEPS - 1), np.clip(STEPS / 2.5 - 0.8, 0, 1), 0),
    "never stops, after a warm-up": (0.6 * (STEPS < 5), np.where(STEPS < 5, 0.1, 2), STEPS > 4, 0),
    "one answer": (np.where(STEPS == 1, 0.6, 0.333), np.where(STEPS == 1, 0.09, 0.001), STEPS > 2, 0.333),
}


@pytest.mark.parametrize("case", WRECKS)
def test_a_run_that_the_first_updates_wrecked_is_told_only_of_the_rate(case):
    reward, entropy, cut, last = WRECKS[case]
    log = tutorial(reward, entropy, np.where(reward == 0.6, 0.25, 1), last, **{CUT: cut})
    for findings in (told_live(log), diagnosis(log).findings):
        assert [found.advice for found in findings] == ["Lower learning_rate 10 to 30 times. Start again."]


def test_a_fault_that_was_there_before_the_divergence_is_not_its_effect():
    task = noisy(np.r_[np.linspace(0.3, 0.8, 80), np.full(40, 0.05)], 120).clip(0)
    columns = {"reward": task, "reward_std": 0.3, "rewards/task/mean": task, "rewards/format/mean": 0}
    found = problems(rows_of(columns | {CUT: np.arange(120) > 82}))
    assert [own.code for own in found] == ["divergence", "dead_reward"]
    assert "This also explains: the length cap cuts off most answers" in found[0].cause


def test_a_run_can_be_stopped_on_an_effect_that_is_not_told():
    watch, (reward, entropy, cut, _) = Watch(), WRECKS["never stops"]
    rows = tutorial(reward, entropy, STEPS > 1, 0, **{CUT: cut})[:30]
    told = [found.code for n in range(1, 31) for found in watch.new_findings({"log_history": rows[:n]})]
    assert (told, watch.confirmed[:3]) == (["divergence"], ["divergence", "truncation", "no_signal"])


def test_advice_that_later_steps_overturn_is_taken_back():
    loss = noisy(np.r_[np.full(300, 2.0), np.full(60, 9.0)], 360)
    flat, diverged = told_live(rows_of({"loss": loss}))
    assert ("raise_rate" in flat.actions, "lower_rate" in diverged.actions) == (True, True)
    assert diverged.advice.endswith("Do this in place of what was advised for loss_flat.")


@pytest.mark.parametrize(
    ("fall", "rate", "words"),
    [(0.001, 1e-7, "about 100"), (0.012, 1e-7, "about 30"), (0.001, 2e-5, "about 10"), (0.001, 2e-4, "3 to 10")],
)
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_loss_that_hardly_moves_shows_how_far_too_low_the_rate_is(kind, fall, rate, words):
    creeping = 0.6931 * np.linspace(1, 1 - fall, 120)
    columns = {"loss": creeping, "rewards/chosen": 0.001} if kind == "DPO" else {"loss": noisy(0.7, 120)}
    log = rows_of(columns | {"learning_rate": rate}) + held_out("loss", creeping[::20], 20) * (kind == "SFT")
    assert problems(log)[0].advice.startswith(f"Raise learning_rate {words} times.")


def test_what_follows_a_divergence_is_not_told_when_the_run_half_recovers():
    steps = np.arange(1, 61)
    reward = np.select([steps == 1, steps < 30], [0.6, 0], noisy(0.55, 60))
    columns = {"reward": reward, "reward_std": 0.25, "entropy": np.where(steps == 1, 0.1, 0.5), CUT: steps > 45}
    assert [found.code for found in told_live(rows_of(columns))] == ["divergence"]


def test_advice_on_a_log_of_verl_names_its_options():
    assert "data.max_response_length" in advice(rows_of({"reward": noisy(0.3, 9), "critic/score/max": 1, CUT: 1}))


@pytest.mark.parametrize(("staleness", "option"), [(0, "use_vllm"), (2, "max_staleness")])
def test_a_gap_to_a_stale_sampler_is_not_blamed_on_precision(staleness, option):
    columns = {"reward": noisy(0.3, 9), "sampling/sampling_logp_difference/mean": 0.3, "staleness/mean": staleness}
    assert option in problems(rows_of(columns))[0].advice


@pytest.mark.parametrize(("waiting", "whole", "is_slow"), [(8, 10, True), (3, 10, False), (0.4, 0.5, False)])
def test_a_step_that_mostly_waits_is_noted(waiting, whole, is_slow):
    log = rows_of({"reward": noisy(0.3, 9), "time/waiting": waiting, "step_time": whole})
    assert ("sampling.max_staleness" in advice(log)) == is_slow
