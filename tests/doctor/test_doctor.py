import json
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from simulated import FAULTS, HEALTHY, RL_FAULTS, rescaled, simulate

from grouptune.core.validation import known_keys
from grouptune.doctor import statistics
from grouptune.doctor.checks import CHECKS, MODULES
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.findings import CATALOGUE, CODES
from grouptune.doctor.log import RunLog, Series
from grouptune.doctor.option_names import OPTIONS
from grouptune.doctor.readers import read_log
from grouptune.doctor.settings import KnownSettings
from grouptune.recipe.settings import Recipe
from grouptune.report.page import write_report

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FIRST_SEED = 10_000


def findings(state, **options):
    return {found.code: found for found in diagnose(RunLog.from_state(state, "run", **options)).findings}


def severities(state):
    return {code: found.severity for code, found in findings(state).items()}


def state_of(columns, every=1):
    rows = zip(*np.broadcast_arrays(*columns.values()), strict=True)
    return {"log_history": [dict(zip(columns, row, strict=True), step=every * n) for n, row in enumerate(rows, 1)]}


def noisy(values, deviation=0.02):
    return values + np.random.default_rng(0).normal(0, deviation, len(values))


RISING = noisy(np.linspace(0.2, 0.8, 120))


@pytest.fixture
def real_logs():
    folder = Path(os.environ.get("GROUPTUNE_TEST_DATA", "absent/data")).parent / "logs"
    if not (folder / "expected.json").is_file():
        pytest.skip("there is no folder of logs beside GROUPTUNE_TEST_DATA")
    return folder


def test_real_logs_are_read_and_meet_their_labels(real_logs):
    found = {
        f"{file.parent.name}/{file.name}": diagnose(read_log(file)).findings for file in real_logs.glob("*/*.json")
    }
    for name, label in json.loads((real_logs / "expected.json").read_text()).items():
        notes = {own.code for own in found[name] if own.severity == "info"}
        problems = {own.code for own in found[name]} - notes
        for any_of in label.get("must", []):
            assert (problems | (notes & {"saturated", "overfitting", "gradient_scale"})) & set(any_of), name
        assert not (problems | notes) & set(label.get("must_not", [])), name
        if label.get("healthy"):
            assert not problems, name
            assert len(notes) <= 2, name


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_in_nine_runs_of_ten(fault):
    found = [fault.partition("/")[0] in findings(simulate(fault, FIRST_SEED + n)) for n in range(30)]
    assert np.mean(found) >= 0.9


@pytest.mark.parametrize("case", HEALTHY)
def test_at_most_two_healthy_runs_in_a_hundred_get_a_warning(case):
    warned = [set(severities(simulate(case, FIRST_SEED + n)).values()) - {"info"} for n in range(150)]
    assert np.mean(list(map(bool, warned))) <= 0.02


@pytest.mark.parametrize("case", [*RL_FAULTS, "healthy/rl"])
def test_findings_do_not_depend_on_the_unit_of_the_rewards(case):
    for seed in range(FIRST_SEED, FIRST_SEED + 3):
        state = simulate(case, seed, steps=200)
        expected = severities(state)
        for factor in (1e-6, 0.37, 1e4):
            assert severities(rescaled(state, factor)) == expected
        # A constant score for the format is full marks if it is positive, and a fine if it is negative.
        for offset in (-7.5, 100):
            assert severities(rescaled(state, offset=offset)) | {"dead_reward": ""} == expected | {"dead_reward": ""}
        assert case != "dead_reward" or "dead_reward" in findings(rescaled(state, offset=-7.5))


def test_a_trend_agrees_with_scipy_when_neighbours_are_not_correlated():
    steps = np.arange(1, 41)
    values = 0.01 * steps + (-1) ** steps
    line, rise = stats.linregress(steps, values, alternative="greater"), statistics.trend(Series("", steps, values))
    assert (rise.value, rise.error) == pytest.approx((39 * line.slope, 39 * line.stderr), rel=0.02)
    assert rise.exceeds(0, line.pvalue * 1.1)
    assert not rise.exceeds(0, line.pvalue * 0.9)


@pytest.mark.parametrize("correlation", [0, 0.3, 0.6])
def test_noise_is_the_error_of_long_means_whatever_the_trend(correlation):
    values = np.random.default_rng(0).normal(size=20_000)
    for row in range(1, len(values)):
        values[row] += correlation * values[row - 1]
    assert statistics.noise(values + np.linspace(0, 50, len(values))) == pytest.approx(1 / (1 - correlation), rel=0.1)


def test_advice_uses_the_option_names_of_the_trainer():
    state = state_of({"reward": RISING, "completions/clipped_ratio": 0.9, "completions/max_length": 8})
    ours = findings(state, dialect="recipe", settings=KnownSettings(max_tokens=16))["truncation"]
    theirs = findings(state)["truncation"]
    assert ("cap of 16 tokens" in ours.evidence, "sampling.max_tokens" in ours.advice) == (True, True)
    assert ("cap of 8 tokens" in theirs.evidence, "max_completion_length" in theirs.advice) == (True, True)


def test_every_recipe_key_in_the_advice_exists_and_every_code_is_in_the_manual():
    keys = {key for ours, _ in OPTIONS.values() for key in re.findall(r"[a-z]+\.[a-z_]+", ours)}
    assert keys - set(known_keys(Recipe)) == set()
    manual = (Path(__file__).parents[2] / "docs/reference/findings.md").read_text(encoding="utf-8")
    assert [code for code in CODES if f"| `{code}` |" not in manual] == []


def test_the_catalogue_and_the_checks_match():
    assert sorted(check.__name__ for check in CHECKS) == sorted(CODES)
    source = "".join(Path(module.__file__).read_text(encoding="utf-8") for module in MODULES)
    variants = set(re.findall(rf'"((?:{"|".join(CODES)})/\w+)"', source))
    assert variants == CATALOGUE.keys() - set(CODES)


def test_a_normal_grpo_loss_is_no_finding():
    kl = np.linspace(0, 0.05, 120)
    for loss in (0, 0.04 * kl):
        assert severities(state_of({"reward": RISING, "loss": loss, "kl": kl, "grad_norm": 1, "clip_ratio": 0})) == {}


def test_the_kl_of_ppo_is_for_a_whole_answer():
    assert severities(state_of({"objective/scores": RISING, "objective/kl": np.linspace(2, 40, 120)})) == {}


@pytest.mark.parametrize(
    ("name", "value", "weights", "is_dead"),
    [
        ("format", 0, {}, True),
        ("format", 1, {}, False),
        ("format", 0, {"format": 0}, False),
        ("rude_penalty", 0, {}, False),
    ],
)
def test_only_a_reward_that_should_fire_can_be_dead(name, value, weights, is_dead):
    state = state_of({"reward": RISING, "rewards/task": RISING, f"rewards/{name}": value})
    assert ("dead_reward" in findings(state, settings=KnownSettings(reward_weights=weights))) == is_dead


def test_a_rare_reward_that_takes_off_is_not_dead():
    late = np.r_[np.zeros(115), np.linspace(0.05, 0.4, 5)]
    assert "dead_reward" not in findings(state_of({"reward": RISING, "rewards/task": RISING, "rewards/format": late}))


def test_old_logs_show_ties_and_truncation_without_their_metrics():
    spread, length = np.where(np.arange(120) % 10, 0, 0.3), np.where(np.arange(120) % 3, 256, 251.5)
    found = findings(state_of({"reward": RISING, "reward_std": spread, "completion_length": length}))
    assert "108 of 120" in found["no_signal"].evidence
    assert "exactly 256 tokens" in found["truncation"].evidence


@pytest.mark.parametrize(("cap", "ties", "severity"), [(4, 0.3, "info"), (4, 1, "warning"), (8, 0.3, "warning")])
def test_a_cap_of_one_word_is_deliberate_if_the_rewards_still_differ(cap, ties, severity):
    state = state_of({"reward": RISING[:3], "frac_reward_zero_std": ties, "completions/clipped_ratio": 1})
    assert findings(state, settings=KnownSettings(max_tokens=cap))["truncation"].severity == severity


def test_a_held_out_reward_that_stays_behind_is_a_proxy_winning():
    state = state_of({"reward": RISING})
    for gain, expected in ((0, {"proxy_wins": "warning"}), (0.4, {})):
        held_out = noisy(0.3 + gain * np.linspace(0, 1, 7), 0.01)
        rows = [{"step": 20 * n, "eval_reward": value} for n, value in enumerate(held_out)]
        assert severities({"log_history": state["log_history"] + rows}) == expected


def test_a_gradient_that_ties_leave_unchanged_comes_from_the_penalty():
    ties = (np.arange(120) % 3 == 0).astype(float)
    columns = {
        "reward": noisy(np.full(120, 0.5)),
        "frac_reward_zero_std": ties,
        "kl": np.minimum(np.arange(120) / 50, 0.2),
    }
    assert "kl_dominates" in findings(state_of({**columns, "grad_norm": 1.0}))
    assert "kl_dominates" not in findings(state_of({**columns, "grad_norm": 1.01 - ties}))


def test_overfitting_names_the_best_step_of_the_set_that_shows_it():
    columns = {"loss": np.linspace(2, 0.5, 10), "eval_a_loss": np.linspace(2, 1, 10), "eval_a_runtime": 1}
    columns |= {"eval_b_loss": 1 + 0.1 * np.abs(np.arange(10) - 3), "eval_b_runtime": 1}
    found = findings(state_of(columns, every=100))["overfitting"]
    assert (found.severity, found.steps) == ("warning", (400, 1000))
    assert "eval_b_loss is best at step 400" in found.evidence


@pytest.mark.parametrize(
    ("metric", "rows", "severity"),
    [
        ("grad_norm", [50], "info"),
        ("grad_norm", range(8), "info"),
        ("loss", [50], "info"),
        ("grad_norm", range(0, 119, 4), "warning"),
        ("loss", range(100, 120), "error"),
        ("grad_norm", range(80, 120), "error"),
    ],
)
def test_a_value_that_is_not_finite_matters_unless_the_run_survives_it(metric, rows, severity):
    columns = {"loss": 2 - RISING, "grad_norm": np.ones(120)}
    columns[metric][list(rows)] = math.nan
    assert severities(state_of(columns)) == {"nonfinite": severity}


def test_a_loss_that_drops_to_exactly_zero_is_a_hidden_nan_unless_it_converged():
    assert severities(state_of({"loss": np.r_[2 - RISING, np.zeros(5)]})) == {"nonfinite": "error"}
    assert severities(state_of({"loss": np.exp(-np.arange(120) / 8).round(4)})) == {}


def test_weights_may_rest_at_the_ends_of_a_schedule_and_without_a_gradient():
    rate = 1e-5 * np.linspace(1, 0, 120) ** 2
    columns = {"loss": 2 - RISING, "learning_rate": rate, "grad_norm": 1}
    assert severities(state_of({**columns, "weight_change": rate * (rate > 5e-7)})) == {}
    assert severities(state_of({**columns, "weight_change": 0, "grad_norm": 0})) == {}
    assert severities(state_of({**columns, "weight_change": 0})) == {"weights_frozen": "error"}


def test_one_cause_is_told_once_and_the_gravest_comes_first():
    assert list(findings(simulate("weights_frozen", 1, steps=300))) == ["weights_frozen"]
    assert list(findings(simulate("saturated", 1, steps=1000))) == ["saturated"]
    flat = {"reward": noisy(np.full(120, 0.5)), "kl": 5.0, "loss": 1.0, "completions/clipped_ratio": 1}
    assert list(findings(state_of(flat))) == ["reference_mismatch", "truncation", "reward_flat"]


def test_a_missing_metric_is_reported_and_not_taken_for_health():
    state = state_of({"reward": RISING, "reward_std": 0.3})
    unjudged = diagnose(RunLog.from_state(state, "run")).unjudged
    assert unjudged["kl"] == ("reference_mismatch", "kl_dominates")
    assert "frac_reward_zero_std" not in unjudged
    assert "kl" not in diagnose(RunLog.from_state(state, "run", settings=KnownSettings(beta=0))).unjudged


@pytest.mark.parametrize("seed", range(8))
def test_no_mix_of_odd_values_breaks_a_diagnosis(seed, tmp_path):
    rng = np.random.default_rng(seed)
    names = [*simulate("healthy/rl", 0, 30)["log_history"][0], "eval_loss", "eval_reward", "frac_unscored"]
    names.remove("step")
    odd = [0, 0, 1, 1, -1, 0.5, 1e-320, 1e308, -1e308, math.nan, math.inf]
    for _ in range(40):
        rows = int(rng.choice([1, 2, 3, 5, 8, 10, 13, 40, 130]))
        shapes = [
            lambda rows=rows: rng.choice(rng.choice(odd, rng.integers(1, 4)), rows),
            lambda rows=rows: np.sort(rng.choice(odd, rows))[:: rng.choice([-1, 1])],
            lambda rows=rows: np.exp(rng.normal(size=rows).cumsum()),
        ]
        kept = rng.choice(names, rng.integers(1, len(names)), replace=False)
        history = state_of({str(name): shapes[rng.integers(3)]() for name in kept}, int(rng.choice([1, 10])))[
            "log_history"
        ]
        gaps, start = rng.choice([0, 0.5]), rng.choice([0, history[0]["step"]])
        history = [
            {**{k: v for k, v in row.items() if rng.random() >= gaps}, "step": row["step"] - start} for row in history
        ]
        log = RunLog.from_state({"log_history": history}, "run")
        assert all(0 <= found.steps[0] <= found.steps[1] <= log.steps for found in diagnose(log).findings)
    write_report([diagnose(log)], tmp_path / "report.html")
