import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from tiny_agents import FORGETFUL_TEMPLATE, Stage, agent_recipe, ask, user
from tiny_serving import make_codec

from grouptune.engine.sampling.even_draws import WHOLE
from grouptune.rollouts.agents.calls import RecordingSession
from grouptune.rollouts.text import answer_text, stop_rules
from grouptune.server import limits
from grouptune.server.calls import read_call
from grouptune.server.chat_model import ChatModel
from grouptune.server.dispatcher import Exchange
from grouptune.server.schema import read_body


class Calls:
    """An episode in which the test writes both the agent's calls and the model's answers."""

    def __init__(self):
        self.codec = codec = make_codec(FORGETFUL_TEMPLATE)
        self.rules = stop_rules(codec, [])
        model = ChatModel(codec, "llama", partial(answer_text, codec, self.rules))
        self.session = RecordingSession(model, SimpleNamespace(key=0, window=lambda *_: WHOLE), 99, 9)

    def start(self, *texts):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        call = read_call(read_body(json.dumps({"messages": messages}).encode()), self.codec)
        exchange = Exchange(self.session, call, lambda: None)
        exchange.start()
        return exchange

    def finish(self, exchange, answer):
        tokens = [*self.codec.encode(answer), 2]
        exchange.completions[0].extend(tokens, [0.0] * len(tokens), [0.0] * len(tokens), self.rules)
        exchange.finish()

    def trained(self, final_text=""):
        return [self.codec.decode(turn.choice.episode.loss_tokens) for turn in self.session.trained_turns(final_text)]


FIRST, SECOND = "<think>a</think>6", "<think>b</think>6"


@pytest.mark.parametrize(
    ("calls", "final_text", "trained"),
    [
        pytest.param([("Q", "1"), ("Q", "x = 12")], "12", ["x = 12"], id="inside a number"),
        pytest.param([("Q", "no"), ("Q", "[yes]"), ("Now you know", "ok")], "", ["[yes]", "ok"], id="inside a word"),
        pytest.param([("Q", "猫"), ("Q", "狗")], "答案是猫", ["猫"], id="without spaces"),
        pytest.param([("Q", FIRST), ("Q", SECOND)], "6", [SECOND], id="same text, quoted"),
        pytest.param([("Q", FIRST), ("Q", SECOND), ("Q", "6", "R", "ok")], "", [SECOND, "ok"], id="same, continued"),
        pytest.param([("Hall", "in"), ("Room", "out"), ("Hall", "up")], "", ["in", "out", "up"], id="a state returns"),
        pytest.param([("A", "x"), ("B", "y"), ("A", "?"), ("A", "z")], "", ["x", "y", "z"], id="and is retried"),
    ],
)
def test_a_retried_answer_is_told_from_one_that_was_used(calls, final_text, trained):
    episode = Calls()
    for *messages, answer in calls:
        episode.finish(episode.start(*messages), answer)
    assert episode.trained(final_text) == trained


def test_a_retry_stays_one_while_another_thread_is_answered():
    episode = Calls()
    first, other = episode.start("Q"), episode.start("R")
    episode.finish(first, "bad")
    episode.finish(other, "other")
    episode.finish(episode.start("Q"), "good")
    assert episode.trained() == ["other", "good"]


@pytest.mark.slow
def test_no_episode_fails_because_the_others_have_asked_for_many_answers(tmp_path, model_folder):
    calls = 6
    assert 2 * calls * limits.CHOICES > limits.SERVING.answers
    together = threading.Barrier(2 * calls)

    def vote(base_url, api_key):
        together.wait(60)
        return ask(base_url, api_key, [user("Q")], n=limits.CHOICES, max_tokens=1)

    def solve(row, base_url, api_key):
        with ThreadPoolExecutor(calls) as pool:
            return sum(map(len, pool.map(vote, [base_url] * calls, [api_key] * calls)))

    stage = Stage(agent_recipe(tmp_path, model_folder, solve), "run.prompts_per_step=1", "sampling.group_size=2")
    metrics = stage.collect().metrics
    assert (metrics["environment/errors"], metrics["reward"]) == (0, calls * limits.CHOICES)
