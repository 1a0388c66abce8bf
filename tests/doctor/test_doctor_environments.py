"""Findings on tools that fail or go unused, and on parts of a reward that are never earned."""

import math

import numpy as np
import pytest
import tiny
from diagnosed import in_rows, in_run, rows_of, severity
from tiny_agents import RESPONSE_TEMPLATE, TOOL_TEMPLATE, recipe, script

import grouptune

slow = pytest.mark.slow
STEPS = np.arange(40)
RISING = np.linspace(0.2, 0.8, 40) + np.random.default_rng(0).normal(0, 0.02, 40)


@pytest.mark.parametrize(
    ("calls", "failures", "since"),
    [
        (2, 1, 1),
        (2, STEPS >= 20, 21),  # the tool broke
        (STEPS < 6, STEPS < 6, 1),  # the policy gave up on it
        (STEPS % 2, STEPS % 2, 2),
        (2, 0.3, None),
        (2, np.maximum(0, 1.5 - STEPS / 10).clip(0, 1), None),  # it learned the form of a call
        (2, STEPS >= 36, None),
        (0.05 * (STEPS < 4), STEPS < 4, None),  # too few calls to tell
    ],
)
def test_tool_calls_that_always_fail_are_found_in_a_written_log(calls, failures, since):
    found = in_rows(rows_of({"reward": RISING, "tools/call_frequency": calls, "tools/failure_frequency": failures}))
    assert [finding.code for finding in found.values()] == ["tools_fail"] * bool(since)
    assert not since or abs(found["tools_fail"].steps[0] - since) <= 1


def test_one_broken_tool_is_named_among_working_ones():
    columns = {"reward": RISING, "tools/call_frequency": 4, "tools/failure_frequency": 0.1}
    columns |= {"tools/add/call_frequency": 3.6, "tools/add/failure_frequency": 0}
    columns |= {"tools/web/call_frequency": STEPS % 2, "tools/web/failure_frequency": np.where(STEPS % 2, 1, math.nan)}
    assert in_rows(rows_of(columns))["tools_fail"].evidence == "From step 2 on, 100% of the calls of web fail."


@pytest.mark.parametrize(
    ("reward", "calls", "expected"), [(0.5, 0 * STEPS, "warning"), (RISING, 0, "info"), (0.5, STEPS == 30, None)]
)
def test_tools_that_are_never_called_are_found(reward, calls, expected):
    found = in_rows(rows_of({"reward": reward, "tools/call_frequency": calls, "tools/failure_frequency": 0}))
    assert severity(found, "tools_unused") == expected


@pytest.mark.parametrize(
    ("name", "columns", "steps", "expected"),
    [
        ("win", {}, 40, "warning"),
        ("win", {}, 5, "info"),
        ("win", {"rewards/win/mean": 0.1 * (STEPS == 30)}, 40, None),
        ("win", {"rewards/win/std": 1}, 40, None),  # as many lose as win
        ("win", {"eval_rewards/win/mean": 0.1}, 40, None),
        ("win", {"rewards/win/errors": 0}, 40, None),  # a function, which `dead_reward` judges
        ("illegal_move", {}, 40, None),
    ],
)
def test_a_part_that_is_never_earned_is_found_in_a_written_log(name, columns, steps, expected):
    usual = {"reward": RISING, "turns/mean": 3, f"rewards/{name}/mean": 0, f"rewards/{name}/std": 0}
    assert severity(in_rows(rows_of(usual | columns)[:steps]), "part_unearned") == expected


class Game:
    can_be_won = False

    def reset(self, seed, row):
        return "Go."

    def step(self, text):
        luck = sum(text.encode()) % 5
        return "", {"effort": luck / 10, "win": float(self.can_be_won and luck == 0), "penalty": 0.0}, True


@slow
@pytest.mark.parametrize("can_be_won", [False, True])
def test_a_game_that_cannot_be_won_is_found_in_a_run(tmp_path, model_folder, monkeypatch, can_be_won):
    monkeypatch.setattr(Game, "can_be_won", can_be_won)
    source = recipe(tmp_path, model_folder, {"use": Game, "eval_episodes": 8})
    history = grouptune.train(source, "run.steps=15", "sampling.max_tokens=2").log_history
    found = in_run(tmp_path / "run")
    assert severity(found, "part_unearned") == (None if can_be_won else "warning")
    assert can_be_won or found["part_unearned"].evidence == "win is 0 in every episode of 15 steps."
    assert history[0]["eval_rewards/effort/stderr"] == pytest.approx(history[0]["eval_rewards/effort/std"] / 8**0.5)


def look() -> str:
    """Works."""
    return "ok"


def web() -> str:
    """Fails."""
    raise ConnectionError("no key was given")


@pytest.mark.parametrize(
    "called", [pytest.param(["look"], marks=slow), ["look", "web"], pytest.param(["lok"], marks=slow)], ids="+".join
)
def test_failing_calls_are_found_in_a_run(tmp_path, monkeypatch, caplog, called):
    tokenizer = tiny.make_tokenizer(TOOL_TEMPLATE)
    tokenizer.response_template = RESPONSE_TEMPLATE
    model = tiny.save_model(tmp_path / "model", tokenizer=tokenizer)
    script(monkeypatch, "".join(f'<call>{{"name":"{name}"}}</call>' for name in called), ".")
    sections = {"data": {"train": [{"prompt": [{"role": "user", "content": "Go."}]}]}, "rewards": [{"use": "length"}]}
    source = recipe(tmp_path, model, {"tools": [look, web]}, **sections)
    row = grouptune.train(source, "run.steps=3", "sampling.max_tokens=70", "sampling.group_size=6").log_history[0]

    assert [row[f"tools/{name}/call_frequency"] for name in ("look", "web")] == ["look" in called, "web" in called]
    assert row.get("tools/web/failure_frequency") == (1 if "web" in called else None)
    found, what = in_run(tmp_path / "run").get("tools_fail"), {"web": "the calls of web", "lok": "all calls"}
    assert (found and found.evidence) == (
        f"From step 1 on, 100% of {what[called[-1]]} fail." if called[-1] in what else None
    )
    assert caplog.text.count("web failed in all of its first 16 calls: ConnectionError: no key") == ("web" in called)
