"""`check` on a device that cannot afford a full trial."""

import pytest

import grouptune
from grouptune.backends.cpu.runtime import CpuRuntime
from grouptune.training.checking import trial

SEVEN_ROWS = "run.prompts_per_step=7"


@pytest.fixture
def slow_device(monkeypatch):
    monkeypatch.setattr(CpuRuntime, "trial_operations", 1.0)
    monkeypatch.setattr(trial, "STEP_SECONDS", 0)


def test_a_fast_device_tries_whole_steps(project):
    result = grouptune.check(project, SEVEN_ROWS)
    assert len(result.samples) == 14
    assert result.estimate.later_step_seconds != result.estimate.first_step_seconds


def test_a_sound_recipe_takes_two_small_steps_on_different_rows(project, slow_device):
    letters = 'rewards=[{use="my_rewards.py:letters"}]'
    result = grouptune.check(project, SEVEN_ROWS, letters, "sampling.group_size=8")
    assert len({group.row for group in result.samples}) == len(result.samples) == 4
    assert result.estimate.later_step_seconds == result.estimate.first_step_seconds


def test_a_dead_reward_is_reported_on_as_many_groups_as_in_a_full_trial(project, slow_device):
    (project.parent / "dead.py").write_text("def never(completions, **_):\n    return [0.0] * len(completions)\n")
    result = grouptune.check(project, SEVEN_ROWS, 'rewards=[{use="dead.py:never"}]')
    assert len(result.samples) == 14
    assert {group.row for group in result.samples} == set(range(7))
    assert "dead_reward" in [finding.code for finding in result.findings]


def test_the_second_step_is_full_if_the_first_was_quick(project, slow_device, monkeypatch):
    monkeypatch.setattr(trial, "STEP_SECONDS", 1000)
    assert len(grouptune.check(project, SEVEN_ROWS).samples) == 2 + 7


def test_the_memory_of_the_rows_that_were_not_tried_is_added(project, slow_device, monkeypatch):
    monkeypatch.setattr(CpuRuntime, "peak_memory", lambda _: 0)
    assert grouptune.check(project, "run.prompts_per_step=2").estimate.memory == 0
    assert grouptune.check(project, SEVEN_ROWS).estimate.memory > 0
