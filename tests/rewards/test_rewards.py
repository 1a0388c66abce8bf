import asyncio
import functools
import math
import time

import numpy as np
import pytest
import torch
from tiny_rewards import answers, scores

from grouptune.core.errors import InputError, TrainingError
from grouptune.data.sources.table import Table
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner
from grouptune.rewards.settings import RewardSettings

LABELS = ["joy", "anger", "very good", "good", "Sci/Tech", "喜び"]


def runner(*uses, labels=LABELS, **keys):
    settings = [RewardSettings(use=use, **keys) for use in uses]
    table = Table("rows.jsonl", [{"label": label} for label in labels], unit="line", kept=range(len(labels)))
    return RewardRunner(build_rewards(settings, [table], ["label"], max_tokens=3))


@pytest.mark.parametrize(
    ("lead_in", "text", "expected"),
    [
        ("", "<think>a</think><answer>b</answer>", 1),
        ("", "<think>\na\nb\n</think>\n\n<answer>b</answer>\n", 1),
        ("<think>\n", "a</think><answer>b</answer>", 1),
        ("<think>Let me", " see</think><answer>b</answer>", 1),
        ("<assistant>", "<think>a</think><answer>b</answer>", 1),
        ("<think>\n", "<think>a</think><answer>b</answer>", 0),
        ("", "a</think><answer>b</answer>", 0),
        ("", "<think>a</think><answer>b</answer><answer>c</answer>", 0),
        ("", "<answer>b</answer><think>a</think>", 0),
        ("", "<think>a<answer>b</answer></think>", 0),
        ("", "<think>a</think><answer> </answer>", 0),
        ("", "<think>a</think><answer>b</answer> and more", 0),
        ("", "", 0),
    ],
)
def test_format(lead_in, text, expected):
    assert scores(runner("format"), answers(text, lead_in=lead_in)) == [expected]


@pytest.mark.parametrize(
    ("gold", "text", "named", "exact"),
    [
        ("joy", "joy", 1, 1),
        ("Joy ", " **JOY**.", 1, 1),
        ("joy", "It is joy.", 1, 0),
        ("joy", "<think>anger? no</think><answer>joy</answer>", 1, 1),
        ("joy", "anger, at first. <answer>joy</answer>", 1, 1),
        ("joy", "<think>joy</think><answer>anger</answer>", 0, 0),
        ("joy", "<think><answer>joy</answer></think>", 0, 0),
        ("joy", "<think>it is joy", 0, 0),
        ("joy", "<answer>joy anger good</answer>", 0, 0),
        ("joy", "<answer>joy</answer><answer>anger</answer>", 0, 0),
        ("joy", "I enjoy joyful things", 0, 0),
        ("very good", "very  good", 1, 1),
        ("good", "very good", 0, 0),
        ("Sci/Tech", "sci/tech", 1, 1),
        ("喜び", "答えは喜びです", 1, 0),
        ("", "joy", None, None),
        (None, "joy", None, None),
    ],
)
def test_label(gold, text, named, exact):
    assert scores(runner("label"), answers(text, label=gold)) == [named]
    assert scores(runner("label", exact=True), answers(text, label=gold)) == [exact]


@pytest.mark.parametrize("gold", [6, 6.0, "6"])
def test_numbers_as_labels(gold):
    batch = answers("7", "6", "It is 6.", "-6", "6.5", "0.6", "16", "6 or 99", label=gold)
    assert scores(runner("label", labels=[gold, 7]), batch) == [0, 1, 1, 0, 0, 0, 0, 0]


def test_label_ignores_reasoning_that_the_prompt_opened():
    assert scores(runner("label"), answers("joy", "anger</think>joy", lead_in="<think>\n", label="joy")) == [0, 1]


@pytest.mark.parametrize(
    "values",
    [[True, False], [1, 0], np.array([1, 0], np.float16), torch.tensor([1, 0]).bfloat16(), [np.True_, torch.tensor(0)]],
)
def test_any_kind_of_number_becomes_float64(values):
    result = runner(lambda **_: values).score(answers("a", "b")).values
    assert (result.dtype, result.tolist()) == (torch.float64, [[1.0], [0.0]])


@pytest.mark.parametrize("values", [[1.0], [1, 2, 3], 1.0, None, "ab", ["1", 0], [math.inf, 0], [[1, 2], 0]])
def test_a_result_of_the_wrong_shape_or_kind_is_refused(values):
    with pytest.raises(InputError, match=r"reward 'mine'.*rows\.jsonl, line 1"):
        runner(lambda **_: values, name="mine").score(answers("a", "b"))


def test_functions_get_trls_arguments():
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        arguments["log_metric"]("calls", 1)
        arguments["log_extra"]("note", ["n"])
        return [0]

    chat = [{"role": "user", "content": "Q"}]
    result = runner(spy).score(answers("a", content=chat, label="joy"), trainer_state="state")
    assert seen["prompts"] == [chat]
    assert seen["completions"] == [[{"role": "assistant", "content": "a"}]]
    assert (seen["completion_ids"], seen["label"], seen["trainer_state"]) == ([[6, 7]], ["joy"], "state")
    assert (result.context.metrics, result.context.columns) == ({"calls": [1.0]}, {"note": ["n"]})


def test_a_function_that_wants_a_missing_column_is_refused_at_once():
    with pytest.raises(InputError, match=r"takes 'labels'.*Did you mean 'label'"):
        runner(lambda completions, labels, **_: [])


def test_partials_objects_and_namesakes_each_have_a_metric():
    def constant(completions, value):
        return [value] * len(completions)

    class Judge:
        def __call__(self, completions):
            return [3] * len(completions)

    rewards = runner(functools.partial(constant, value=1), functools.partial(constant, value=2), Judge())
    assert list(rewards.rewards) == ["constant", "constant_2", "Judge"]
    assert rewards.score(answers("a")).values.tolist() == [[1, 2, 3]]


def test_a_reward_that_raises_costs_only_its_answer_and_is_shown_once(caplog):
    def inverse(completions):
        return [1 / int(text) for text in completions]

    rewards, batch = runner(inverse), answers("1", "2") + answers("0", "4", line=8)
    assert scores(rewards, batch) == [1, 0.5, 0, 0.25]
    assert rewards.score(batch).failed[:, 0].tolist() == [False, False, True, False]
    assert caplog.text.count("ZeroDivisionError") == 1
    assert "'inverse' raised on an answer to rows.jsonl, line 8" in caplog.text


def test_a_reward_that_always_raises_stops_the_run():
    new, proven = (runner(lambda completions: [1 / int(completions[0])], max_outage=0) for _ in range(2))
    for text in "100":
        proven.score(answers(text))
    for rewards in (new, proven):
        with pytest.raises(TrainingError, match="ZeroDivisionError"):
            rewards.score(answers("0"))


def test_an_async_reward_runs_inside_a_running_event_loop():
    async def slow(completions):
        return await asyncio.gather(*(asyncio.sleep(0.2, int(text)) for text in completions))

    async def notebook():
        return scores(runner(slow), answers(*map(str, range(32))))

    start = time.monotonic()
    assert asyncio.run(notebook()) == list(range(32))
    assert time.monotonic() - start < 3


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        ("ABCD", "I need a moment", 0),
        ("BACD", "B is a good choice", 1),
        ("BACD", "b", 1),
        (["toxic", "safe"], "non-toxic", 0),
        (["non-toxic", "toxic"], "It is non-toxic", 1),
        (["5"], ".5", 0),
        (["1.0", "0.0"], "It is 1", 1),
        (["1234"], "1,234.", 1),
        (["007", "7"], "7", 0),
    ],
)
def test_labels_that_are_easily_misread(labels, text, expected):
    assert scores(runner("label", labels=labels), answers(text, label=labels[0])) == [expected]


def test_a_reward_that_fails_only_on_batches_is_reported(caplog):
    rewards = runner(lambda completions: [1 / (len(completions) == 1)])
    assert scores(rewards, answers("a", "b")) == [1, 1]
    assert "ZeroDivisionError" in caplog.text


def test_two_async_rewards_wait_at_the_same_time():
    both = asyncio.Barrier(2)

    async def meets_the_other(completions):
        await asyncio.wait_for(both.wait(), timeout=5)
        return [1.0] * len(completions)

    assert runner(meets_the_other, meets_the_other).score(answers("a")).values.tolist() == [[1, 1]]
