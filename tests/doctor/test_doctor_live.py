import numpy as np
import pytest
from simulated import HEALTHY, simulate

from grouptune.doctor import live
from grouptune.doctor.live import Watch


def replay(state):
    """The steps at which codes are told, with their severity."""
    watch, rows, told = Watch(), [], []
    for row in state["log_history"]:
        rows.append(row)
        found = watch.new_findings({**state, "log_history": rows, "global_step": row["step"]})
        told += [(finding.code, row["step"], finding.severity) for finding in found]
    return told


def first_steps(**columns):
    """Of a long run. The last value of each column repeats."""
    rows = [{name: values[min(n, len(values) - 1)] for name, values in columns.items()} for n in range(20)]
    return {"max_steps": 1000, "log_history": [{**row, "step": step} for step, row in enumerate(rows, 1)]}


@pytest.mark.parametrize(("code", "deadline"), [("truncation", 3), ("weights_frozen", 20), ("reference_mismatch", 1)])
def test_a_wrong_setting_is_told_early_and_once(code, deadline):
    [step] = [step for told, step, _ in replay(simulate(code, 10_000, steps=60, every=1)) if told == code]
    assert step <= deadline


@pytest.mark.parametrize(
    ("code", "columns"),
    [
        ("dead_reward", {"reward": [0.3, 0.4], "rewards/task/mean": [0.3, 0.4], "rewards/format/mean": [0]}),
        ("constant_answer", {"reward": [0.3], "frac_commonest_answer": [0.2, 0.5, 0.7, 1]}),
        ("divergence", {"reward": [0.3, 0], "reward_std": [0.2, 0], "entropy": [5, 1, 0.1]}),
        ("divergence", {"reward": [0.3], "entropy": [0.5, 3, 8]}),
        ("divergence", {"reward": [0.3], "kl": [0, 4, 20]}),
        ("entropy_collapse", {"reward": [0.3, 0.6, 1], "frac_reward_zero_std": [0, 0, 1], "entropy": [5, 1.5, 0.01]}),
    ],
)
def test_a_broken_start_is_told_within_twenty_steps(code, columns):
    assert code in [told for told, _, _ in replay(first_steps(**columns))]


@pytest.mark.parametrize("case", HEALTHY)
def test_many_looks_at_a_healthy_run_raise_no_alarm(case):
    for seed in range(10_000, 10_005):
        told = replay(simulate(case, seed, steps=40 if case == "healthy/quick" else 300))
        assert [code for code, _, severity in told if severity != "info"] == []


def test_a_flat_reward_waits_for_half_the_plan_and_saturation_does_not():
    steps = {
        code: step for case in ("reward_flat", "saturated") for code, step, _ in replay(simulate(case, 1, 1000, 5))
    }
    assert steps["saturated"] < 600
    assert 500 <= steps["reward_flat"] < 700


def test_the_rows_read_in_all_grow_linearly(monkeypatch):
    read, from_state = [], live.RunLog.from_state

    def counting(state, *arguments):
        read.append(len(state["log_history"]))
        return from_state({"log_history": []}, *arguments)

    monkeypatch.setattr(live.RunLog, "from_state", counting)
    replay({"max_steps": 20_000, "log_history": [{"step": step} for step in range(1, 20_001)]})
    assert read[:20] == list(range(1, 21))
    assert read[-1] == 20_000
    assert np.sum(read) < 30 * 20_000
