"""Options, time limits and retries of users' functions."""

import asyncio
import itertools
import signal
import threading
import time

import pytest
import torch
from tiny_rewards import answers, runner_on, scores

from grouptune.core.errors import InputError, TrainingError
from grouptune.rewards.scores import Scores

BATCH = [answer for line in range(14) for answer in answers(*(str(8 * line + n) for n in range(8)), line=line)]


def test_options_are_keyword_arguments():
    def scaled(completions, factor, offset=0, **_):
        return [factor * int(text) + offset for text in completions]

    assert scores(runner_on([{}], scaled, options={"factor": 2, "offset": 1}), answers("3")) == [7]
    for options, message in (
        ({}, "takes 'factor'"),
        ({"factor": 1, "ofset": 1}, "no option 'ofset'. Did you mean 'offset'"),
        ({"factor": 1, "label": 1}, "would hide a column"),
    ):
        with pytest.raises(InputError, match=message):
            runner_on([{"label": 1}], scaled, options=options)


@pytest.mark.parametrize("keys", [{"per_answer": True}, {"per_answer": True, "concurrency": 4}])
def test_per_answer_repeats_only_the_calls_that_failed(keys):
    def asks_a_service(completions, log_extra):
        if next(calls) % 20 == 0:
            raise ConnectionError
        log_extra("echo", completions)
        return list(map(int, completions))

    calls = itertools.count(1)
    result = runner_on([{}], asks_a_service, **keys).score(BATCH * 2)
    assert result.values[:, 0].tolist() == list(range(112)) * 2
    assert result.context.columns["echo"] == [answer.text for answer in BATCH * 2]
    assert next(calls) - 1 == 117


def test_a_loop_over_the_batch_is_repeated_for_the_groups_that_failed(caplog):
    def ask(text):
        if next(calls) % 20 == 0:
            raise ConnectionError
        return int(text)

    calls = itertools.count(1)
    assert scores(runner_on([{}], lambda completions: list(map(ask, completions))), BATCH) == list(range(112))
    assert (next(calls) - 1, "per_answer = true" in caplog.text) == (150, True)


def test_an_exception_in_the_list_fails_only_its_answer():
    async def ask(text):
        if next(calls) % 20 == 0:
            raise ConnectionError
        return int(text)

    async def asks_a_service(completions):
        return await asyncio.gather(*map(ask, completions), return_exceptions=True)

    calls = itertools.count(1)
    assert scores(runner_on([{}], asks_a_service), BATCH) == list(range(112))
    assert next(calls) - 1 == 117


def runs_the_code(completions):
    for code in completions:
        exec(code)
    return [1] * len(completions)


def yields(completions):
    yield from runs_the_code(completions)


async def runs_it_in_a_task(completions):
    async def run():
        return runs_the_code(completions)

    return await asyncio.create_task(run())


@pytest.mark.parametrize("keys", [{}, {"timeout": 5}])
@pytest.mark.parametrize("function", [runs_the_code, yields, runs_it_in_a_task])
def test_any_way_out_costs_only_its_answer(function, keys):
    ways = ["raise SystemExit(0)", "raise GeneratorExit", "raise asyncio.CancelledError"]
    assert scores(runner_on([{}], function, **keys), answers("pass", *ways, "pass")) == [1, 0, 0, 0, 1]


def test_a_call_that_hangs_is_timed_out(caplog):
    async def waits(completions):
        await asyncio.sleep(60 * ("hang" in completions))
        return [1] * len(completions)

    assert scores(runner_on([{}], waits, timeout=0.5, retries=1), answers("a", "hang")) == [1, 0]
    rewards = runner_on([{}], runs_the_code, timeout=0.5, per_answer=True, retries=0)
    assert scores(rewards, answers("pass", "time.sleep(3)")) == [1, 0]
    assert caplog.text.count("no reply within 0.5 s (rewards.timeout)") == 2


def test_a_call_that_loops_for_ever_stops_the_run_and_one_that_waits_does_not(monkeypatch):
    def hangs(completions):
        while completions == ["loops"] and not release.is_set():
            pass
        return [release.wait(60 * (completions == ["waits"])) + 1]

    monkeypatch.setattr("grouptune.usercode.threads.RUNAWAY_SECONDS", 0)
    rewards, release = runner_on([{}], hangs, timeout=0.5, per_answer=True, retries=0), threading.Event()
    try:
        assert [scores(rewards, answers("a", text)) for text in ("waits", "loops")] == [[1, 0], [1, 0]]
        with pytest.raises(TrainingError, match=r"rewards\.timeout\) is still looping"):
            rewards.score(answers("a"))
    finally:
        release.set()


def test_without_a_timeout_a_function_may_use_signals():
    assert scores(runner_on([{}], runs_the_code), answers(f"signal.signal({signal.SIGUSR1:d}, signal.SIG_DFL)")) == [1]


def test_a_function_that_always_hangs_is_not_waited_for_on_every_answer():
    calls = []
    with pytest.raises(TrainingError, match="CallTimeout"):
        runner_on([{}], lambda: calls.append(time.sleep(0)) or time.sleep(1), timeout=0.01).score(BATCH)
    assert len(calls) <= 17


@pytest.mark.parametrize("first_refused", [0, 3], ids=["whole batch", "from the middle on"])
def test_a_short_outage_is_waited_out_and_charged_to_no_answer(monkeypatch, first_refused):
    def service(completions):
        return [1 / (next(calls) <= first_refused or len(pauses) >= 3)]

    calls, pauses = itertools.count(), []
    rewards = runner_on([{}], service, per_answer=True)
    rewards.score(answers("a"))
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert (scores(rewards, BATCH[:24]), len(pauses)) == ([1] * 24, 3)


def test_answers_that_hang_at_the_start_do_not_cost_the_others():
    def hangs_on_the_first_group(completions):
        release.wait(30 * (int(completions[0]) < 8))
        return [1]

    release = threading.Event()
    rewards = runner_on([{}], hangs_on_the_first_group, timeout=0.2, per_answer=True, concurrency=8, retries=1)
    assert scores(rewards, BATCH[:24]) == [0] * 8 + [1] * 16
    release.set()


def test_rows_that_a_reward_declines_do_not_hide_its_outage():
    def service(completions):
        return [None if text == "other task" else 1 / is_up for text in completions]

    rewards, is_up = runner_on([{}], service, max_outage=0), True
    rewards.score(answers("a"))
    is_up = False
    with pytest.raises(TrainingError, match=r"'service' now fails.*ZeroDivisionError"):
        rewards.score(answers("other task") + answers("b", line=2))


def numbers(completions):
    return list(map(float, completions))


@pytest.mark.parametrize(
    ("texts", "keys", "totals"),
    [
        (["1", "crash"], {}, [1, 0]),
        (["-1", "-5", "crash"], {}, [-1, -5, -5]),
        (["1", "5", "crash"], {"weight": -2}, [-2, -10, -10]),
        (["-1", "crash"], {"weight": -1}, [1, 0]),
        (["-1", "crash"], {"on_failure": -9}, [-1, -9]),
        (["1", "crash"], {"on_failure": "unscored"}, [1, float("nan")]),
    ],
)
def test_crashing_a_reward_is_never_a_gain(texts, keys, totals):
    assert runner_on([{}], numbers, **keys).score(answers(*texts)).totals.tolist() == pytest.approx(totals, nan_ok=True)


def test_what_a_failure_scores_does_not_depend_on_how_the_batch_was_split():
    rewards, batches = runner_on([{}], numbers), [answers("-5", "2"), answers("crash", "3"), answers("crash")]
    whole = rewards.score([answer for batch in batches for answer in batch])
    joined = Scores.joined([rewards.score(batch) for batch in batches], torch.arange(5))
    assert joined.totals.tolist() == whole.totals.tolist() == [-5, 2, -5, 3, -5]
