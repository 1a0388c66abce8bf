import json
from functools import partial

import pytest
from test_call_formats import ARGUMENTS, QUESTION, SCHEMAS, calling, codec_of, published
from tiny_agents import FORGETFUL_TEMPLATE, user
from tiny_serving import make_codec

from grouptune.core.episodes import Episode, Stop
from grouptune.data.chat.assistant_turns import TurnWriter
from grouptune.data.chat.codec import TemplateInputs
from grouptune.engine.sampling.completions import Request
from grouptune.rollouts.agents.history import History
from grouptune.rollouts.text import answer_text, stop_rules
from grouptune.server.answers import AnswerReader
from grouptune.server.calls import read_call
from grouptune.server.chat_model import ChatModel
from grouptune.server.schema import read_body

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
SLOPPY_CALL = '<tool_call>\n{"name":"add",  "arguments":{"b":2.0,"a":1}}\n</tool_call>'
NEXT = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class Client:
    """Has answers recorded, each in a token for every character, which is not how the tokenizer would write it."""

    def __init__(self, template=None, codec=None):
        self.codec = codec = codec or make_codec(template)
        self.model = ChatModel(codec, "llama", partial(answer_text, codec, stop_rules(codec, [])))
        self.history = History(self.model)

    def call(self, messages, **body):
        return read_call(read_body(json.dumps({"model": "any", "messages": messages, **body}).encode()), self.codec)

    def prompt(self, messages, **body):
        return self.history.prompt(self.call(messages, **body))

    def answer(self, messages, text, ending=Stop.TOKEN, **body):
        call = self.call(messages, **body)
        prompt = self.history.prompt(call) + (opening := self.model.call_opening(call))
        tokens = prompt + (text if isinstance(text, tuple) else self.spelt(text) + (2,) * (ending is Stop.TOKEN))
        episode = Episode(tokens, tuple(range(len(prompt), len(tokens))), ending)
        choice = AnswerReader(self.model, call, prompt, len(opening)).choice(episode, Request(prompt, 1, 0))
        self.history.record(call, [choice])
        return tokens, choice.message

    def spelt(self, text):
        return tuple(token for character in text for token in self.codec.encode(character))

    def rest(self, prompt, start):
        assert prompt[: len(start)] == start
        return self.codec.show(prompt[len(start) :])


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.mark.parametrize("sent_back", [" ab ab\n", "ab ab", [{"type": "text", "text": "ab ab"}]])
def test_an_answer_that_is_sent_back_keeps_its_ids(sent_back):
    client = Client()
    tokens, _ = client.answer([user("Q")], " ab ab\n")
    assert len(client.spelt("ab")) > len(client.codec.encode("ab"))
    assert client.rest(client.prompt([user("Q"), assistant(sent_back), user("R")]), tokens) == NEXT.format("R")


@pytest.mark.parametrize("sent_back", ["ab ", "ab", "ab STOP", "abSTOP"])
def test_a_stop_string_may_be_cut_off_or_added_again(sent_back):
    client = Client()
    tokens, message = client.answer([user("Q")], "ab STOP", Stop.STRING, stop=["STOP"])
    assert message["content"].strip() == "ab"
    prompt = client.prompt([user("Q"), assistant(sent_back), user("R")], stop=["STOP"])
    assert client.rest(prompt, tokens) == "<|im_end|>" + NEXT.format("R")


@pytest.mark.parametrize("arguments", ['{"a": 1, "b": 2}', '{\n "b": 2.0,\n "a": 1\n}'])
def test_a_tool_call_keeps_its_ids_under_other_json_and_another_call_id(arguments):
    client = Client()
    tokens, message = client.answer([user("Q")], SLOPPY_CALL, tools=TOOLS)
    assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    call = {"id": "mine", "type": "function", "function": {"name": "add", "arguments": arguments}}
    chat = [user("Q"), assistant(None, tool_calls=[call]), {"role": "tool", "tool_call_id": "mine", "content": "3"}]
    assert client.rest(client.prompt(chat, tools=TOOLS), tokens) == NEXT.format("<tool_response>\n3\n</tool_response>")
    call["function"]["arguments"] = '{"a": 1, "b": 3}'
    assert client.prompt(chat, tools=TOOLS) == client.model.prompt(client.call(chat, tools=TOOLS))


def test_an_edited_answer_is_tokenized_as_it_was_sent():
    client, chat = Client(), [user("Q"), assistant("ab!"), user("R")]
    client.answer([user("Q")], "ab")
    assert client.prompt(chat) == client.model.prompt(client.call(chat))


def test_answers_keep_their_ids_when_the_messages_around_them_change():
    client = Client()
    client.answer([user("Q")], "ab")
    client.answer([user("Q"), assistant("ab"), user("R")], "abab")
    chat = [user("Other"), assistant("abab"), user("S"), assistant("made up"), user("T"), assistant("ab"), user("U")]
    prompt, plain = client.prompt(chat), client.model.prompt(client.call(chat))
    assert client.codec.show(prompt) == client.codec.show(plain)
    assert len(prompt) == len(plain) + 3


def test_dropped_reasoning_comes_back_only_in_the_place_where_it_was_written():
    client = Client(FORGETFUL_TEMPLATE)
    example = [user("Example"), assistant("4"), user("Q")]
    tokens, message = client.answer(example, "<think>hm</think>4")
    assert message == assistant("4", reasoning_content="hm")
    assert client.rest(client.prompt([*example, assistant("4"), user("R")]), tokens) == NEXT.format("R")
    assert "hm" not in client.codec.show(client.prompt([user("Other"), assistant("4"), user("R")]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "glm4moe", "gemma4_v10", "gptoss"]
)
def test_a_tools_result_follows_the_recorded_call_as_the_chat_template_writes_it(name):
    client = Client(codec=(codec := codec_of(published(name))))
    first, body = calling(ARGUMENTS[1:]), {"tools": SCHEMAS}
    exchange = TurnWriter(codec, TemplateInputs(SCHEMAS)).exchange(QUESTION, [first])
    written = codec.encode_after(exchange.prompt, exchange.written.rstrip())
    tokens, message = client.answer(QUESTION, written, **body)
    chat = [*QUESTION, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Seven"}]
    ours, rendered = client.prompt(chat, **body), client.model.prompt(client.call(chat, **body))
    assert ours[: len(tokens)] == tokens
    assert "Seven" in (ending := codec.show(ours[len(tokens) - len(written) :]))
    assert codec.show(rendered).endswith(ending)
