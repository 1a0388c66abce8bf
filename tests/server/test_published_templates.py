"""With each published chat template, what a model writes comes back as the message that it stands for."""

from functools import partial

import pytest
from template_sweep import TEMPLATES, TOOLS, assistant, call, tokenizer_for, user

from grouptune.core.errors import InputError
from grouptune.data.chat.assistant_turns import TurnWriter
from grouptune.data.chat.codec import Codec
from grouptune.engine.sampling.completions import Completion
from grouptune.rollouts.text import answer_text, stop_rules
from grouptune.server.answers import TEXT_FIELDS, AnswerReader, TextStream
from grouptune.server.calls import read_call
from grouptune.server.chat_model import ChatModel
from grouptune.server.schema import Body
from grouptune.server.sessions import Session

pytestmark = pytest.mark.slow

QUESTION = [user("Rain?")]


def recited(model, message, **fields):
    """Have the model write `message` token by token, and return what a client gets, with its text before the end."""
    codec, asked = model.codec, read_call(Body(messages=QUESTION, **fields), model.codec)
    exchange = TurnWriter(codec, asked.inputs).exchange(QUESTION, [message])
    tokens, opening = list(codec.encode_after(exchange.prompt, exchange.written)), model.call_opening(asked)
    written = exchange.written if not opening else None
    assert tuple(tokens[: len(opening)]) == opening
    del tokens[: len(opening)]
    completion = Completion(Session(model).request(asked, prompt := model.prompt(asked) + opening, 0))
    completion.extend(tokens, [0.0] * len(tokens), [0.0] * len(tokens), stop_rules(codec, []))
    stream = TextStream(reader := AnswerReader(model, asked, prompt, len(opening)))
    deltas = [stream.feed([token]) for token in completion.answer[:-1]]
    found = reader.choice(completion.episode(), completion.request).message
    for field in TEXT_FIELDS:
        assert found.get(field, "").startswith("".join(delta.get(field, "") for delta in deltas))
    if written and message.get("reasoning_content", "none") in written:
        assert found["reasoning_content"] == message["reasoning_content"]
    return found, "".join(delta.get("content", "") for delta in deltas)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name])
def test_answers_reasoning_and_calls_come_back_as_they_were_written(name):
    codec = Codec(tokenizer_for(name), frozenset())
    model = ChatModel(codec, "llama", partial(answer_text, codec, stop_rules(codec, [])))
    for message in (assistant("Yes, it is wet."), assistant("Yes, it is wet.", reasoning_content="Look.")):
        found, early = recited(model, message, chat_template_kwargs={"enable_thinking": True})
        assert (found["content"].strip(), early.strip()[:7]) == ("Yes, it is wet.", "Yes, it")
    try:
        _ = model.call_reader
    except InputError:  # its requests with tools are refused
        return
    for fields in ({}, {"tool_choice": "required"}, {"parallel_tool_calls": False}):
        found, early = recited(model, assistant(tool_calls=[call("Oslo")]), tools=TOOLS, **fields)
        assert [each["function"] for each in found["tool_calls"]] == [call("Oslo")["function"]]
        assert found["content"] == early == ""
