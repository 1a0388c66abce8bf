"""Options, time limits and retries of users' functions."""

import asyncio
import itertools
import os
import signal
import threading
import time

import pytest
from tiny_rewards import answers, runner_on, scores

from grouptune.core.errors import InputError, TrainingError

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
    ways = ["raise SystemExit(0)", "os._exit(0)", "raise GeneratorExit", "raise asyncio.CancelledError"]
    exit_now = os._exit
    assert scores(runner_on([{}], function, **keys), answers("pass", *ways, "pass")) == [1, *[None] * 4, 1]
    assert os._exit is exit_now


def test_a_call_that_hangs_is_timed_out_and_ended(caplog):
    async def waits(completions):
        await asyncio.sleep(60 * ("hang" in completions))
        return [1] * len(completions)

    assert scores(runner_on([{}], waits, timeout=0.2, retries=1), answers("a", "hang")) == [1, None]
    time.sleep(0.2)
    before = set(threading.enumerate())
    rewards = runner_on([{}], runs_the_code, timeout=0.2, per_answer=True, retries=0)
    assert scores(rewards, answers("pass", "while True: pass", "time.sleep(0.5)")) == [1, None, None]
    assert "no result within 0.2 s (rewards.timeout)" in caplog.text
    for thread in set(threading.enumerate()) - before:
        thread.join(2)
        assert not thread.is_alive()


def test_without_a_timeout_a_function_may_use_signals():
    assert scores(runner_on([{}], runs_the_code), answers(f"signal.signal({signal.SIGUSR1:d}, signal.SIG_DFL)")) == [1]


def test_a_function_that_always_hangs_is_not_waited_for_on_every_answer():
    calls = []
    with pytest.raises(TrainingError, match="CallTimeout"):
        runner_on([{}], lambda: calls.append(time.sleep(0)) or time.sleep(1), timeout=0.01).score(BATCH)
    assert len(calls) <= 17


def test_a_short_outage_is_waited_out(monkeypatch):
    def service(completions):
        return [1 / (len(pauses) == 0 or sum(pauses) >= 3)] * len(completions)

    pauses, rewards = [], runner_on([{}], service)
    rewards.score(answers("a"))
    pauses.append(0)
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert (scores(rewards, answers("b", "c")), sum(pauses)) == ([1, 1], 3)


def test_answers_that_hang_at_the_start_do_not_cost_the_others():
    def hangs_on_the_first_group(completions):
        release.wait(30 * (int(completions[0]) < 8))
        return [1]

    release = threading.Event()
    rewards = runner_on([{}], hangs_on_the_first_group, timeout=0.2, per_answer=True, concurrency=8, retries=1)
    assert scores(rewards, BATCH[:24]) == [None] * 8 + [1] * 16
    release.set()


def test_rows_that_a_reward_declines_do_not_hide_its_outage(monkeypatch):
    def service(completions):
        return [None if text == "other task" else 1 / is_up for text in completions]

    monkeypatch.setattr("grouptune.rewards.runner.OUTAGE_PAUSES", (0,), raising=False)
    rewards, is_up = runner_on([{}], service), True
    rewards.score(answers("a"))
    is_up = False
    with pytest.raises(TrainingError, match=r"'service' now fails.*ZeroDivisionError"):
        rewards.score(answers("other task") + answers("b", line=2))
