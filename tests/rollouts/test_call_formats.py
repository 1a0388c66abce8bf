"""Tool calls as published chat templates write them, and tools for the templates that have none."""

import json
from pathlib import Path

import pytest
import tiny
import trl
from tiny_agents import Stage, recipe, script
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import grouptune
from grouptune.core.episodes import Episode, Stop
from grouptune.data.chat.assistant_turns import TurnWriter
from grouptune.data.chat.call_reader import CallReader
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.turn_separators import turn_separator_ids
from grouptune.models.loading.tool_template import with_tools

QUESTION = [{"role": "user", "content": "Run it."}]
# In the manner of Mistral's templates before version 11: the calls are one list, and each needs an id.
MISTRAL = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.tool_calls %}"
    "[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}{{ dict(c.function, id=c.id) | tojson }}"
    "{{ ']</s>' if loop.last else ', ' }}{% endfor %}{% elif m.role == 'tool' %}"
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    "[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
STOPS = ["</s>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|user|>", "<|observation|>", "<end_of_utterance>"]
STOPS += ["<|call|>", "<|return|>", "<turn|>", "<|tool_response>"]


def run(code: str, times: int, options: dict) -> str:
    """Runs code.

    Args:
        code: The code.
        times: How often.
        options: For the interpreter.
    """
    return code * times


SCHEMAS = [get_json_schema(run)]
del SCHEMAS[0]["function"]["return"]  # the model is not shown it
ARGUMENTS = [
    {"code": '    say("a, b}")\nend', "times": 2, "options": {"name": "x", "fast": 1}},
    {"code": "7", "times": 1, "options": {}},
]


def published(name):
    return MISTRAL if name == "mistral" else (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def codec_of(template):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": STOPS})
    return Codec(tokenizer, frozenset([2]))


def calling(arguments):
    functions = [{"name": "run", "arguments": own} for own in arguments]
    calls = [{"type": "function", "id": "123456789", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.mark.parametrize(
    ("name", "family", "found"),
    [
        ("qwen2_5", "llama", "hermes"),
        ("qwen3_thinking_2507", "llama", "hermes"),
        ("qwen3_coder", "qwen3_moe", "qwen3-coder"),  # for this family transformers expects JSON
        ("nemotron_3_nano", "nemotron_h", "qwen3-coder"),
        ("llama3_1", "llama", "llama3"),
        ("llama3_2", "llama", "llama3"),
        ("mistral", "mistral", "mistral"),
        ("mistral_medium_3_5", "mistral", "mistral-v11"),
        ("glm4moe", "glm4_moe", "glm"),
        ("lfm2_2_5_v4", "lfm2", "lfm2"),
        ("gemma4_v10", "gemma4_text", "gemma4"),
        ("gptoss", "gpt_oss", "harmony"),
        *((f"+{name}", "llama", "hermes") for name in ("smollm2", "gemma3", "phi4_mini", "mistral_v2", "smolvlm")),
    ],
)
def test_calls_are_read_as_the_template_writes_them_and_their_results_are_shown(name, family, found):
    codec = codec_of(with_tools(published(name[1:])) if name[0] == "+" else published(name))
    reader, writer = CallReader(codec, family, None), TurnWriter(codec, TemplateInputs(SCHEMAS))
    assert reader.format == found

    def read(message):
        exchange = writer.exchange(QUESTION, [message])
        turn = codec.encode_after(exchange.prompt, exchange.written.rstrip())
        return turn, reader.read(codec.encode(exchange.prompt), turn, SCHEMAS)

    answer = read({"role": "assistant", "content": '{"name": "Ann", "age": 3}'})[1]
    assert (answer["content"], answer.get("tool_calls")) == ('{"name": "Ann", "age": 3}', None)
    arguments = ARGUMENTS[: 1 if found in ("llama3", "harmony") else 2]
    turn, message = read(calling(arguments))
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "run", "arguments": a} for a in arguments]
    results = [{"role": "tool", "name": "run", "content": f"result{n}"} for n in range(len(arguments))]
    joint = codec.show(turn_separator_ids(codec, Episode(turn, tuple(range(len(turn))), Stop.TOKEN), results))
    assert all(result["content"] in joint for result in results)
    assert "qzx" not in joint


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", '<think>Or <tool_call>{"name": "a"}</tool_call>?</think>No.', []),
        ("hermes", 'Wait. <tool_call>{"name": "a", "arguments": {}}', ["a"]),
        ("llama3", '<|python_tag|>{"type": "function", "name": "a", "parameters": {"b": {}}}', ["a"]),
        ("llama3", '{"name": "a", "parameters": {}}; {"name": "b", "parameters": {}}', ["a", "b"]),
        ("qwen3-coder", "<function=a>\n</function>", ["a"]),
        ("mistral-v11", "[TOOL_CALLS]a[CALL_ID]123456789[ARGS]{}", ["a"]),
    ],
)
def test_what_models_write_beside_the_templates_own_form(name, text, calls):
    codec = codec_of(published("qwen2_5"))
    message = CallReader(codec, "", name).read(codec.encode("?"), codec.encode(text), ())
    assert [call["function"]["name"] for call in message.get("tool_calls", ())] == calls


def test_channels_are_read_as_gpt_oss_writes_them():
    codec = codec_of(published("gptoss"))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call, answer = (
        CallReader(codec, "gpt_oss", None).read(codec.encode("?"), codec.encode(thought + text), ())
        for text in (
            '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"times": 2}<|call|>',
            "<|channel|>final<|message|>Done.<|return|>",
        )
    )
    assert (call["content"], call["tool_calls"][0]["function"]) == ("", {"name": "run", "arguments": {"times": 2}})
    assert answer == {"role": "assistant", "reasoning_content": "Hm.", "content": "Done."}


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "phi4_mini", "llama3"])
def test_adding_tools_changes_no_chat_without_them(name):
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION, {"role": "assistant", "content": "No."}, *QUESTION]
    own, changed = published(name), with_tools(published(name))
    assert codec_of(changed).render(chat, True) == codec_of(own).render(chat, True)
    assert with_tools(changed) == changed


def test_a_model_without_tools_learns_them_in_sft_uses_them_in_grpo_and_keeps_them(tmp_path, monkeypatch):
    tokenizer = tiny.make_tokenizer(published("smollm2"))
    model = tiny.save_model(tmp_path / "model", tokenizer=tokenizer, max_position_embeddings=2048)
    chat = [*QUESTION, calling(ARGUMENTS[1:]), {"role": "tool", "content": "7"}, {"role": "assistant", "content": "7."}]
    data = {"train": [{"messages": chat, "tools": SCHEMAS}], "train_on": "assistant"}
    sft = {"method": "sft", "output_dir": tmp_path / "sft", "model": {"name": model}, "data": data}
    with pytest.raises(grouptune.InputError, match=r'set model\.chat_template, to "with-tools"'):
        grouptune.train(sft)
    trained = grouptune.train(sft, "model.chat_template=with-tools").model_dir

    call = json.dumps({"name": "run", "arguments": ARGUMENTS[1]})
    script(monkeypatch, f"<tool_call>\n{call}\n</tool_call>", "7.")
    sections = {"data": {"train": [{"prompt": QUESTION}]}, "rewards": [{"use": "length"}]}
    stage = Stage(recipe(tmp_path, str(trained), {"tools": [run]}, **sections), "sampling.max_tokens=120")
    expected = AutoTokenizer.from_pretrained(trained).apply_chat_template(chat, tools=SCHEMAS, tokenize=False)
    assert stage.show(stage.collect().episodes[0]) + "\n" == expected
    assert "<|im_start|>user\n<tool_response>\n7\n</tool_response><|im_end|>" in expected
    assert json.dumps(SCHEMAS[0]) in expected
