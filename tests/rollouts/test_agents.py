import asyncio
import json
import os
import socket
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import nullcontext, suppress

import PIL.Image
import psutil
import pytest
import tiny
import torch
from tiny_agents import Stage, agent_recipe, ask, assert_same_gradients, rewriting_agent, user

from grouptune.core import interrupts
from grouptune.core.episodes import Stop
from grouptune.core.errors import InputError, Outage
from grouptune.engine.sampling.completions import StopRules
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.recipe.loading import load_recipe
from grouptune.rollouts.agents.calls import RecordingSession
from grouptune.server.dispatcher import LiveCompletion
from grouptune.training.job import Job

ONE_GROUP = ("run.prompts_per_step=1", "sampling.group_size=2")


@pytest.fixture
def answered(monkeypatch):
    """The sampled turn of every answer that an agent was sent, by the episode's session."""
    turns, record = {}, RecordingSession.answered

    def recording(session, call, choices):
        turns.setdefault(session, []).extend(choice.episode for choice in choices)
        record(session, call, choices)

    monkeypatch.setattr(RecordingSession, "answered", recording)
    return turns


def length_reward(completions, **_):
    return [len(chat[-1]["content"]) for chat in completions]


def chatting(row, base_url, api_key):
    messages = [user(row["question"])]
    for _ in range(3):
        messages += [ask(base_url, api_key, messages, temperature=0, seed=1)[0], user("More.")]
    return sum(messages[-2]["content"].encode()) % 7


@pytest.mark.parametrize(
    ("family", "budget"), [("llama", 2000), ("llama", 90), pytest.param("bloom", 2000, marks=pytest.mark.slow)]
)
def test_a_rewritten_history_has_the_gradients_of_the_stock_model_on_each_call_alone(
    tmp_path, answered, family, budget
):
    model = tiny.save_model(tmp_path / "model", family, eos_token_id=list(range(2, 40)))
    stage = Stage(agent_recipe(tmp_path, model, rewriting_agent), f"run.token_budget={budget}")
    batch, network = stage.collect(), stage.engine.policy.model
    assert [len(episode.branches) for episode in batch.episodes] == [3] * 8
    stage.engine.start_training(1)
    stage.engine.forward_backward(batch)
    ours = tiny.take_gradients(network)

    by_tokens = {tuple(sorted(t for turn in own for t in turn.loss_tokens)): own for own in answered.values()}
    calls = [by_tokens[tuple(sorted(episode.loss_tokens))] for episode in batch.episodes]
    assert {len(own) for own in calls} == {5}
    alone = [tiny.stock_logprobs(network, own, vocabulary=stage.job.method.vocabulary).cpu() for own in calls]
    sampled = torch.tensor([value for own in calls for turn in own for value in turn.logprobs])
    torch.testing.assert_close(sampled, torch.cat(alone), atol=1e-4, rtol=0)
    gains = sum(own.sum() * advantage for own, advantage in zip(alone, batch.advantages, strict=True))
    (-gains / len(sampled)).backward()
    assert_same_gradients(ours, tiny.take_gradients(network))


def test_a_growing_history_is_one_branch_whose_tokens_are_computed_once(tmp_path, model_folder, monkeypatch):
    stage, computed, compute = Stage(agent_recipe(tmp_path, model_folder, chatting)), [], ModelRunner.compute
    monkeypatch.setattr(ModelRunner, "compute", lambda s, r, t, i: (computed.extend(t), compute(s, r, t, i)))
    episodes = stage.collect().episodes
    assert {(len(episode.branches), episode.stop) for episode in episodes} == {(1, Stop.DONE)}
    assert len({episode.tokens for episode in episodes}) == 8  # the run's temperature and seed held
    contexts = [episode.context for episode in episodes]
    assert len(computed) == len({context[:end] for context in contexts for end in range(1, len(context) + 1)})


@pytest.mark.slow
def test_the_order_in_which_an_agents_threads_call_does_not_change_the_episode(tmp_path, model_folder):
    order = ["a", "b", "c"]

    def solve(row, base_url, api_key):
        said = {name: ask(base_url, api_key, [user(name)])[0]["content"] for name in order}
        return len(ask(base_url, api_key, [user(json.dumps(said, sort_keys=True))])[0]["content"])

    stage = Stage(agent_recipe(tmp_path, model_folder, solve), *ONE_GROUP)
    first = stage.collect().episodes
    order.reverse()
    assert [(e.tokens, e.loss_positions) for e in stage.collect().episodes] == [
        (e.tokens, e.loss_positions) for e in first
    ]


def retrying(say):
    say("Q")
    return say("Q")


def keeping_the_first(say):
    first, _ = say("Q"), say("Q")
    return first + say("Q", *first, "Go on")


def choosing_one_of_n(say):
    chosen = say("Q", n=3)[1]
    return [chosen, *say("Q", chosen, "Go on")]


def quoting_two_of_n(say):
    quoted = say("Q", n=3)[1:]
    return quoted + say(f"Which is better? {quoted[0]['content']} Or: {quoted[1]['content']}")


def voting_in_secret(say):
    return say("Q", n=3)


def consulting_a_helper(say):
    return say("Q") + say("Is it safe?") + say("R")


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan", [retrying, keeping_the_first, choosing_one_of_n, quoting_two_of_n, voting_in_secret, consulting_a_helper]
)
def test_only_the_answers_that_an_agent_may_have_used_are_trained(tmp_path, model_folder, monkeypatch, plan):
    monkeypatch.setattr(StopRules, "first_stop", lambda _, answer, start: (len(answer), None))
    expected = []

    def solve(row, base_url, api_key):
        def say(*chat, **options):
            return ask(base_url, api_key, [user(own) if isinstance(own, str) else own for own in chat], **options)

        expected.append(sorted(message["content"] for message in plan(say)))
        return 1

    stage = Stage(agent_recipe(tmp_path, model_folder, solve), *ONE_GROUP, "sampling.max_tokens=12")
    [group] = (batch := stage.collect()).samples
    trained = [sorted(m["content"] for m in own.messages if m["role"] == "assistant") for own in group.answers]
    assert sorted(trained) == sorted(expected)
    assert [len(episode.loss_positions) for episode in batch.episodes] == [12 * len(expected[0])] * 2


@pytest.mark.slow
def test_a_call_whose_client_has_left_is_not_trained(tmp_path, model_folder, monkeypatch):
    extend = LiveCompletion.extend

    def stalling(completion, *args):
        give_up = time.monotonic() + 30
        while completion.request.max_tokens == 4 and not completion.is_cancelled and time.monotonic() < give_up:
            time.sleep(0.01)
        extend(completion, *args)

    def solve(row, base_url, api_key):
        with pytest.raises(TimeoutError):
            ask(base_url, api_key, [user("slow")], timeout=0.2, max_tokens=4)
        return len(ask(base_url, api_key, [user("quick")], max_tokens=3)[0]["content"])

    monkeypatch.setattr(LiveCompletion, "extend", stalling)
    stage = Stage(agent_recipe(tmp_path, model_folder, solve), *ONE_GROUP)
    for episode in stage.collect().episodes:
        assert (episode.stop, len(episode.loss_positions), "slow" in stage.show(episode)) == (Stop.DONE, 3, False)


def test_each_episode_has_its_own_key_and_its_own_copy_of_the_row(tmp_path, model_folder):
    given = []

    def solve(row, base_url, api_key):
        given.append((base_url, api_key))
        row["notes"].append(ask(base_url, api_key, [user("Q")]))
        return len(row["notes"])

    # Columns with these names would be malformed if grouptune read them.
    rows = {"train": [{"notes": ["one"], "tools": ["search"], "messages": 5, "image": "none.png", "prompt": [1]}]}
    batch = Stage(agent_recipe(tmp_path, model_folder, solve, data=rows), *ONE_GROUP).collect()
    assert (batch.metrics["reward"], len(set(given))) == (2, 2)
    assert given[0][0].startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        ask(*given[0], [user("Q")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("result", "rewards", "expected"),
    [
        (True, [], {"reward": 1, "rewards/agent/mean": 1}),
        ({"right": 1, "cost": -0.25}, [], {"reward": 0.75, "rewards/right/mean": 1, "rewards/cost/mean": -0.25}),
        ("forty-two", [{"use": length_reward}], {"reward": 9, "rewards/agent/mean": None}),
        (2, [{"use": "length"}], {"rewards/agent/mean": 2}),
        ("6", [{"use": "match", "column": "answer"}], {"reward": 1}),
    ],
)
def test_an_agent_returns_a_reward_its_parts_or_its_final_text(tmp_path, model_folder, result, rewards, expected):
    async def solve(row, base_url, api_key):
        await asyncio.to_thread(ask, base_url, api_key, [user(row["question"])])
        return result

    source = agent_recipe(tmp_path, model_folder, solve, rewards=rewards)
    batch = Stage(source, *ONE_GROUP, "run.diagnostics=true").collect()
    assert {name: batch.metrics.get(name) for name in expected} == expected
    assert ("agent" in batch.samples[0].answers[0].rewards) != isinstance(result, str)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "result", "message"),
    [(1, None, "must give a reward"), (1, {"a": "b"}, "finite number"), (0, 1, "must call the address")],
)
def test_an_agent_that_never_works_stops_the_run_with_the_cause(tmp_path, model_folder, calls, result, message):
    def solve(row, base_url, api_key):
        [ask(base_url, api_key, [user("Q")]) for _ in range(calls)]
        return result

    with pytest.raises(Outage, match=f"The agent failed on every episode.*{message}"):
        Stage(agent_recipe(tmp_path, model_folder, solve), *ONE_GROUP).collect()


@pytest.mark.slow
def test_a_refusal_that_the_agent_hides_is_named(tmp_path, model_folder):
    def solve(row, base_url, api_key):
        with suppress(urllib.error.HTTPError):
            ask(base_url, api_key, [user("Q")], logit_bias={"5": 1})
        return 0

    with pytest.raises(Outage, match=r"its call was refused.*logit_bias"):
        Stage(agent_recipe(tmp_path, model_folder, solve), *ONE_GROUP).collect()


@pytest.mark.slow
@pytest.mark.parametrize("on_failure", ["worst", "unscored"])
def test_an_agent_that_raises_or_hangs_costs_only_its_episode(tmp_path, model_folder, caplog, on_failure):
    fates, cancelled = iter(["raise", "exit", "hang", "persist", "work", "work"]), threading.Event()

    async def solve(row, base_url, api_key):
        fate = next(fates)
        await asyncio.to_thread(ask, base_url, api_key, [user("Q")])
        if fate == "raise":
            raise KeyError("the tool broke")
        if fate == "exit":
            sys.exit(3)
        try:
            await asyncio.sleep(600 * (fate == "hang"))
        except asyncio.CancelledError:
            cancelled.set()
        while fate == "persist":  # it never stops calling
            await asyncio.gather(asyncio.to_thread(ask, base_url, api_key, [user("Q")]), return_exceptions=True)
        return -2

    agent = {"use": solve, "timeout": 4, "max_turns": 2, "on_failure": on_failure}
    batch = Stage(agent_recipe(tmp_path, model_folder, agent), ONE_GROUP[0], "sampling.group_size=6").collect()
    assert sorted(episode.stop for episode in batch.episodes) == ["done"] * 2 + ["error"] * 2 + ["timeout"] * 2
    assert (batch.metrics["environment/errors"], batch.metrics["reward"]) == (4, -2)
    assert len(batch.unmasked()) == (6 if on_failure == "worst" else 2)
    assert "agent.on_failure" in caplog.text
    assert cancelled.wait(30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "stop"), [("More.", Stop.TURNS), ("x " * 20_000, Stop.LENGTH)], ids=["turns", "context"]
)
def test_an_agent_that_raises_at_a_limit_scores_worst_and_is_no_fault(tmp_path, model_folder, caplog, text, stop):
    def solve(row, base_url, api_key):
        messages = [user("Q")]
        while row["question"] == "endless" or len(messages) == 1:
            messages += [ask(base_url, api_key, messages)[0], user(text)]
        return -1

    rows = {"train": [{"question": "endless"}, {"question": "short"}]}
    source = agent_recipe(tmp_path, model_folder, {"use": solve, "max_turns": 2}, data=rows)
    metrics = Stage(source, "sampling.group_size=2").collect().metrics
    assert (metrics[f"stops/{stop}"], metrics["environment/errors"], metrics["reward"]) == (0.5, 0, -1)
    assert "used up agent.max_turns" in caplog.text
    assert "failed" not in caplog.text


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
row = json.load(sys.stdin)
body = json.dumps({"model": "gpt-5", "messages": [{"role": "user", "content": row["question"]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
"""


def command_stage(folder, model, ending, *overrides, **sections):
    (folder / "agent.py").write_text(PROGRAM + ending)
    agent = {"command": [sys.executable, "-S", "agent.py", "$HOME; a b"], "folder": folder}
    return Stage(agent_recipe(folder, model, agent, **sections), *ONE_GROUP, *overrides)


def test_a_command_gets_the_row_and_its_own_key_past_any_proxy(tmp_path, model_folder, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "example.org")
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, "the user's own")
    rows = {"train": [{"question": "Where?", "map": PIL.Image.new("L", (2, 2))}]}
    with socket.socket() as proxy:  # bound and not listening, so it refuses all
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setattr(os, "environ", {**os.environ, "http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}"})
        ending = """
assert "the user's own" not in os.environ.values() and sys.argv[1:] == ["$HOME; a b"]
assert row["map"].startswith("data:image/png;base64,")
assert os.environ["no_proxy"] == "example.org,127.0.0.1"
print("a log " * 500_000)
print(json.dumps({"right": 1, "cost": -0.5}))
"""
        metrics = command_stage(tmp_path, model_folder, ending, data=rows).collect().metrics
    assert (metrics["reward"], metrics["rewards/right/mean"]) == (0.5, 1)


@pytest.mark.slow
def test_with_rewards_what_a_command_prints_is_text_and_never_a_reward(tmp_path, model_folder):
    stage = command_stage(tmp_path, model_folder, "print(1000)", rewards=[{"use": length_reward}])
    assert stage.collect().metrics["reward"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"), [("1 / 0", "status 1. ZeroDivisionError"), ("print('done')", "last line must be its reward")]
)
def test_a_command_that_fails_says_why(tmp_path, model_folder, ending, message):
    with pytest.raises(Outage, match=message):
        command_stage(tmp_path, model_folder, ending).collect()


@pytest.mark.slow
@pytest.mark.parametrize("end", ["return", "timeout", "interrupt"])
def test_no_process_of_a_command_outlives_its_episode(tmp_path, model_folder, monkeypatch, end):
    ending = f"""
child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
open(f"{{child.pid}}.pid", "w").close()
time.sleep({0 if end == "return" else 600})
print(1)
"""
    stage = command_stage(tmp_path, model_folder, ending, f"agent.timeout={4 if end == 'timeout' else 60}")

    def interrupt():
        if end == "interrupt" and len(list(tmp_path.glob("*.pid"))) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(interrupts, "check", interrupt)
    with nullcontext() if end == "return" else pytest.raises(Outage if end == "timeout" else KeyboardInterrupt):
        stage.collect()
    pids, give_up = [int(file.stem) for file in tmp_path.glob("*.pid")], time.monotonic() + 30
    while (alive := list(filter(is_running, pids))) and time.monotonic() < give_up:
        time.sleep(0.05)
    assert (len(pids), alive) == (2, [])


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("agent", "sections", "message"),
    [
        ({}, {}, "either a function"),
        ({"command": "node agent.js"}, {}, "as a list"),
        ({"command": ["node agent.js"]}, {}, "no program 'node agent.js'.*each argument"),
        ({"use": "solve"}, {}, "file.py:function"),
        ({"use": lambda row: 0}, {}, r"must take \(row, base_url, api_key\)"),
        ({"use": chatting, "output": "text"}, {}, "must score that text"),
        ({"use": chatting}, {"method": "sft"}, "a method that samples"),
        ({"use": chatting}, {"environment": {"use": "consulting"}}, r"leave out \[environment\]"),
        ({"use": chatting}, {"data": {"train": [{"a": 1}], "prompt": "{a}"}}, "leave out data.prompt"),
    ],
)
def test_a_bad_agent_table_is_refused_before_the_model_is_loaded(tmp_path, model_folder, agent, sections, message):
    with pytest.raises(InputError, match=message):
        Job(load_recipe(agent_recipe(tmp_path, model_folder, agent, **sections)))
