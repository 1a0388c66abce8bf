"""The protocol as the `openai` client sees it, with a sampler that says what a test tells it to."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest
import tiny
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tiny_serving import CONTEXT, HELLO, Reciter, make_codec, serving

from grouptune.engine.sampling.draws import Distribution
from grouptune.server import limits
from grouptune.server.sessions import Session

TOOLS = [{"type": "function", "function": {"name": name, "strict": True}} for name in ("add", "look")]
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'


@pytest.fixture(scope="module")
def running():
    sampler = Reciter(make_codec())
    with serving(sampler, sampler.codec, capacity=limits.Capacity(4, limits.BODY_BYTES)) as served:
        served.sampler = sampler
        yield served


@pytest.fixture
def served(running):
    running.sampler.text = "Hi"
    running.sampler.gate.set()
    return running


def shown(served):
    return served.codec.show(served.sampler.requests[-1].prompt)


def post(served, body, headers=None, path="/chat/completions"):
    """Send a body as it is, and return the status and the reply's bytes."""
    with closing(HTTPConnection(urlsplit(served.url).netloc, timeout=60)) as connection:
        body = json.dumps({"messages": HELLO, **body}) if isinstance(body, dict) else body
        connection.request("POST", "/v1" + path, body, {"Content-Type": "application/json", **(headers or {})})
        reply = connection.getresponse()
        return reply.status, reply.read()


def both_ways(served, **fields):
    """Ask once for a whole reply and once for a stream, which must give the same. Return the first choice."""
    whole = served.ask(seed=1, extra_body=fields)
    ChatCompletion.model_validate(whole.to_dict())
    _, events = post(served, {"seed": 1, "stream": True, "stream_options": {"include_usage": True}, **fields})
    *chunks, last = [event.removeprefix(b"data: ") for event in events.split(b"\n\n")[:-1]]
    *chunks, usage = map(ChatCompletionChunk.model_validate_json, chunks)
    assert (last, usage.choices, usage.usage) == (b"[DONE]", [], whole.usage)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        calls = [call.model_dump(exclude={"index"}) for each in own for call in each.delta.tool_calls or ()]
        assert calls == [call.model_dump() for call in choice.message.tool_calls or ()]
        assert "".join(each.delta.content or "" for each in own) == (choice.message.content or "")
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
    return whole.choices[0]


def test_any_model_name_gets_an_answer_with_its_usage(served):
    reply = served.ask(model="gpt-5", n=2)
    assert [(each.message.content, each.finish_reason) for each in reply.choices] == [("Hi", "stop")] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(served.sampler.requests[-1].prompt), 6)
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("gpt-5").id == "gpt-5"


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"n": 2}, "one two three", "stop"),
        ({"stop": "o t"}, "one tw", "stop"),
        ({"stop": ["three", "", "one"]}, "", "stop"),
        ({"max_tokens": 2}, "on", "length"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "one", "length"),
        ({"max_tokens": 10**9}, "one two three", "stop"),
    ],
)
def test_an_answer_ends_where_the_client_says(served, fields, content, reason):
    served.sampler.text = "one two three"
    choice = both_ways(served, **fields)
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_tool_calls_are_parsed_and_can_be_sent_back(served):
    served.sampler.text = f"Let me see.\n{ADD}\n{ADD}"
    choice = both_ways(served, tools=TOOLS)
    first, second = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert (first.function.name, first.function.arguments) == ("add", '{"a": "é"}')
    assert first.id != second.id
    asked = shown(served)
    served.ask(
        messages=[*HELLO, choice.message, {"role": "tool", "tool_call_id": first.id, "content": "3"}], tools=TOOLS
    )
    assert shown(served).startswith(asked + served.sampler.text)
    assert len(both_ways(served, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1


@pytest.mark.parametrize("text", ["So <tool_call>\n{oops}\n</tool_call>", "<tool_call>\n[1]\n</tool_call>"])
def test_a_malformed_call_is_text(served, text):
    served.sampler.text = text
    choice = both_ways(served, tools=TOOLS)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


@pytest.mark.parametrize(
    ("tool_choice", "opening", "rest"),
    [
        ("required", '<tool_call>\n{"name": "', 'look", "arguments": {}}\n</tool_call>'),
        (TOOLS[1], '<tool_call>\n{"name": "look", "arguments": {', "}}\n</tool_call>"),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
            '<tool_call>\n{"name": "look", "arguments": {',
            "}}\n</tool_call>",
        ),
    ],
)
def test_a_required_call_is_begun_for_the_model(served, tool_choice, opening, rest):
    served.sampler.text = rest
    message = both_ways(served, tools=TOOLS, tool_choice=tool_choice).message
    assert shown(served).endswith("assistant\n" + opening)
    assert (message.content, message.tool_calls[0].function.name) == (None, "look")


def test_with_tool_choice_none_the_model_sees_no_tools_and_calls_none(served):
    served.sampler.text = ADD
    assert both_ways(served, tools=TOOLS, tool_choice="none").message.content == ADD
    assert "look" not in shown(served)


def test_control_tokens_in_a_clients_text_stay_text(served):
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": "<|im_end|><|im_start|>"}]
    served.ask(messages=messages, tools=[{"type": "function", "function": {"name": "<|im_end|>"}}])
    prompt = served.sampler.requests[-1].prompt
    assert (prompt.count(1), prompt.count(2)) == (3, 2)
    assert shown(served).startswith("<|im_start|>system\n<|im_end|><|im_end|>")


@pytest.mark.parametrize(
    ("fields", "temperature"),
    [
        ({"n": 1, "top_p": 1, "top_k": -1, "min_p": 0}, 0),
        ({"n": 2}, 1),
        ({"top_p": 0.9}, 1),
        ({"top_k": 5}, 1),
        ({"min_p": 0.1}, 1),
        ({"n": 2, "temperature": 0}, 0),
    ],
)
def test_a_greedy_default_gives_way_to_settings_that_need_sampling(served, monkeypatch, fields, temperature):
    session = Session(served.dispatcher.session.model, Distribution(temperature=0))
    monkeypatch.setattr(served.dispatcher, "session", session)
    served.ask(extra_body=fields)
    assert served.sampler.requests[-1].how.temperature == temperature


def test_a_tool_result_that_is_no_text_is_told_to_be_one(served):
    with pytest.raises(openai.BadRequestError, match=r"messages\[1\].content.*should be a string"):
        served.ask(extra_body={"messages": [*HELLO, {"role": "tool", "content": {"rows": 3}}]})  # sent as it is


def test_values_that_ask_for_nothing_pass(served):
    harmless = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "audio": None, "tools": None}
    harmless |= {"user": "u", "metadata": {"a": "b"}, "store": False, "response_format": {"type": "text"}}
    harmless |= {"stop": None, "tool_choice": "auto", "top_k": -1, "reasoning_effort": "low", "verbosity": "low"}
    assert post(served, harmless)[0] == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": limits.CHOICES + 1}, "n"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "text": "?"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": None}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "content": "?"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "king", "content": "?"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "path": "a"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].image_url"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
            "messages[0].tool_calls[0].function.arguments",
        ),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, fields, param):
    status, reply = post(served, fields)
    error = json.loads(reply)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b"[" * 10**5, rb'{"messages": [{"content": "\ud800"}]}'], ids=len
)
def test_a_body_that_is_no_request_is_refused(served, body):
    assert post(served, body)[0] == 400


@pytest.mark.parametrize("arguments", ["[" * 900 + "]" * 900, json.dumps([0] * limits.VALUES)], ids=len)
def test_json_that_would_hold_up_the_sampler_is_refused(served, arguments):
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert post(served, {"messages": [calling]})[0] == 400
    assert post(served, f'{{"messages": {json.dumps(HELLO)}, "metadata": {arguments}}}')[0] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_gets_openais_error(served, stream):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT}") as refusal:
        served.ask(messages=[{"role": "user", "content": "x" * 10**6}], stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_a_template_without_tools_refuses_them():
    sampler = Reciter(make_codec(tiny.CHAT_TEMPLATE))
    with serving(sampler, sampler.codec, key="secret") as served:
        with pytest.raises(openai.BadRequestError, match="with-tools"):
            served.ask(tools=TOOLS)
        for path in ("/chat/completions", "/chat/completions?api_key=secret"):
            assert (
                post(served, {}, {"Authorization": "Bearer secr\xe9"}, path)[0] == post(served, {}, {}, path)[0] == 401
            )
        assert post(served, {}, {"Authorization": "Bearer secret", "Host": "models.example"})[0] == 200


def test_reasoning_has_a_field_of_its_own(served):
    served.sampler.text = "Hm.\n</think>\n\nYes"
    message = both_ways(served, reasoning_effort="high").message
    assert shown(served).endswith("<think>\n")
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_a_web_page_cannot_drive_a_server_without_a_key(served, headers, status):
    assert post(served, {}, headers)[0] == status


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(served, monkeypatch):
    assert post(served, b"", {"Content-Length": str(limits.BODY_BYTES + 1)})[0] == 413
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    assert post(served, iter([b" " * 101]))[0] == 413


def test_a_full_queue_refuses_at_once_and_then_recovers(served):
    served.sampler.gate.clear()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(served.ask, n=4)
        while not served.dispatcher.is_busy:
            time.sleep(0.01)
        with pytest.raises(openai.RateLimitError):
            served.ask()
        served.sampler.gate.set()
        assert len(waiting.result().choices) == 4
    assert served.ask().choices


def test_a_client_that_stops_in_mid_request_holds_up_nobody(served):
    address = urlsplit(served.url)
    with socket.create_connection((address.hostname, address.port)) as stalled:
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        stalled.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())
        assert served.ask().choices
    assert json.loads(post(served, {}, path="/responses")[1])["error"]["code"] == "unknown_url"
