"""What is trained, stopped at and rewarded under published chat templates."""

import json
import re

import pytest
import tiny
from template_sweep import CHATS, TEMPLATES, TOOLS, assistant, call, codec_for, result, sweep, tokenizer_for, user
from tiny_rewards import built

from grouptune.core.episodes import Answer, Episode, Stop
from grouptune.core.errors import InputError
from grouptune.data.chat.turn_separators import turn_separator_ids
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.settings import DataSettings
from grouptune.data.sources.files import load_table
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import Context

# One for each way of opening, rewriting or ending a turn.
QUICK = ["cohere2", "deepseekv3", "diffusion_gemma", "gemma4", "gemma4_v10", "glm4_7", "gptoss", "inkling", "laguna"]
QUICK += ["llama3_1_v2", "mistral_v3", "nemotron_3_nano", "olmo3_think", "phi3", "qwen3", "smolvlm"]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES]
)
def test_every_kind_of_chat_is_trained_as_the_template_has_it_written(name):
    outcomes = sweep(name)
    assert {case: outcome for case, outcome in outcomes.items() if outcome.startswith("wrong")} == {}
    assert outcomes["plain", "{}"] == "trained"


def read(name, chat, train_on="assistant", ignore=(), **columns):
    """The trained text of each episode, and the warnings."""
    tokenizer = tokenizer_for(name)
    table = load_table([{"messages": chat, **columns}])
    examples = SupervisedExamples(table, DataSettings(train_on=train_on, ignore=list(ignore)), codec_for(tokenizer))
    return [tokenizer.decode(item.loss_tokens) for item in examples.episodes(0)], examples.left_out.describe()


@pytest.mark.parametrize("first", [{}, {"thinking": "Look."}, {"content": "Let me see."}])
def test_all_that_follows_a_tools_result_is_trained_when_the_template_rewrites_the_call(first):
    chat = [user("Rain?"), {**assistant(tool_calls=[call("Oslo")]), **first}, result("Drizzle")]
    trained, warnings = read("gptoss", [*chat, assistant("Yes.", thinking="Wet.")], tools=TOOLS)
    assert "".join(trained).endswith(
        '{"city": "Oslo"}<|call|>'
        "<|channel|>analysis<|message|>Wet.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"
    )
    assert all(text in trained[0] for text in first.values())
    assert warnings == []


@pytest.mark.parametrize(
    ("name", "fields", "trained"),
    [
        ("glm4_7", {}, "</think>A<|user|>"),
        ("nemotron_3_nano", {}, "</think>A<|im_end|>\n"),
        ("lfm2_2_5_v3", {}, "</think>A<|im_end|>\n"),
        ("olmo3_think", {}, "</think>A<|endoftext|>"),
        ("olmo3_think", {"reasoning": "R"}, "R</think>A<|endoftext|>"),
    ],
)
def test_a_block_that_the_prompt_opens_is_closed(name, fields, trained):
    assert read(name, [user("Q"), assistant("A", **fields)]) == ([trained], [])


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("gemma4", "<tool_call|><|tool_response>"),
        ("glm4_7", "</tool_call><|observation|>"),
        ("nemotron_3_nano", "</tool_call>\n<|im_end|>\n"),
        ("deepseekv3_v2", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    ],
)
@pytest.mark.parametrize("train_on", ["all", "completion"])
def test_a_call_is_trained_up_to_the_token_at_which_sampling_stops(name, end, train_on):
    [trained], _ = read(name, CHATS["tool call"][:2], train_on, ["tools"] * ("deepseek" in name), tools=TOOLS)
    assert trained.endswith(end)
    assert "Oslo" in trained


@pytest.mark.parametrize(
    ("name", "chat", "train_on", "part", "key"),
    [
        ("qwen3", CHATS["reasoning"], "all", 'reasoning.*data.train_on = "assistant"', "reasoning"),
        ("qwen3", [user("Q"), assistant("a</think>b</think>c")], "all", "reasoning", "reasoning"),
        ("deepseek_r1_distill", CHATS["reasoning in the text"], "all", "reasoning", "reasoning"),
        ("qwen3_5_nothink", CHATS["reasoning"], "assistant", "reasoning.*enable_thinking", "reasoning"),
        ("llama3", CHATS["reasoning"], "auto", "reasoning.*no place", "reasoning"),
        ("llama3_1", [user("Q"), assistant("Oslo", tool_calls=[call("Oslo")])], "assistant", "text", "assistant"),
        ("qwen3", [user("Q"), assistant("A", name="Ann")], "all", "field 'name'", "name"),
        ("gptoss", [user("Q"), {"role": "system", "content": "Q"}, assistant("A")], "all", "text", "system"),
    ],
)
def test_what_the_template_leaves_out_is_refused_unless_it_is_ignored(name, chat, train_on, part, key):
    with pytest.raises(InputError, match=f"row 1: the model would not get .*{part}.*add '{key}' to data.ignore"):
        read(name, chat, train_on)
    warning = read(name, chat, train_on, [key])[1][0]
    assert re.match(f"Left out of 1 of 1 rows, the first at the list of rows, row 1: .*{part}", warning)


@pytest.mark.parametrize(
    ("chat", "train_on", "part"),
    [
        (CHATS["reasoning"], "completion", "the reasoning of an earlier turn"),
        ([user("Q"), assistant("A", language="en")], "all", "field 'language'"),
        ([user("Q"), assistant("A"), user("Thanks")], "assistant", "text.*'user'"),
    ],
)
def test_what_is_left_out_but_would_teach_nothing_is_only_named(chat, train_on, part):
    [warning] = read("qwen3", chat, train_on)[1]
    assert re.search(part, warning)


@pytest.mark.parametrize("train_on", ["all", "assistant"])
def test_a_second_call_that_the_template_drops_is_refused(train_on):
    with pytest.raises(InputError, match="leaves out tools or their calls"):
        read("gptoss", CHATS["two tool calls"], train_on, tools=TOOLS)


def test_a_tools_result_inside_the_assistants_message_is_not_trained():
    message = assistant("Yes.", tool_calls=[call("Oslo")], tool_responses=[{"name": "weather", "response": "Wet"}])
    with pytest.raises(InputError, match="a message of its own"):
        read("gemma4", [user("Q"), message])


def test_each_row_has_its_own_template_arguments():
    tokenizer = tokenizer_for("qwen3")
    cells = [{"enable_thinking": False}, {"enable_thinking": True}, {"enable_thinking": None}, None]
    cells.append(json.dumps(cells[0]))
    table = load_table([{"prompt": [user("Q")], "completion": "A", "chat_template_kwargs": cell} for cell in cells])
    examples = SupervisedExamples(table, DataSettings(), codec_for(tokenizer))
    for index, thinks in enumerate([False, True, True, True, False]):
        expected = tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, enable_thinking=thinks)
        [episode] = examples.episodes(index)
        assert (
            list(examples.prompt(index).tokens)
            == list(episode.tokens[: episode.loss_positions[0]])
            == expected["input_ids"]
        )


@pytest.mark.parametrize(
    ("name", "token", "is_text"),
    [
        ("qwen3_vl", "<|price|>", False),
        ("qwen3", "<think>", False),
        ("gemma4", "<|channel>", False),
        ("qwen3_vl", "<|image_pad|>", True),
        ("qwen3_vl", "<|video_pad|>", True),
        ("phi4_mini", "<|system|>", True),
        ("glm4_7", "<|observation|>", True),
        ("gptoss", "<|channel|>", True),
        ("laguna", "</user>", True),
        ("mistral_large_4", "[TOOL_RESULTS]", True),
    ],
)
def test_only_tokens_that_frame_turns_or_stand_for_images_stay_text(name, token, is_text):
    tokenizer = tokenizer_for(name)
    tokenizer.add_tokens([token], special_tokens=True)
    table = load_table([{"prompt": [user(text)]} for text in ("Q", f"Q{token}")])
    examples = Examples(table, DataSettings(), codec_for(tokenizer))
    without, written = (examples.prompt(index).tokens for index in range(2))
    assert len(written) - len(without) == (len(token) if is_text else 1)


def answer_to(name, text, **kwargs):
    row = {"prompt": [user("Q")], "label": "joy", "chat_template_kwargs": kwargs}
    prompt = Examples(load_table([row]), DataSettings(), codec_for(tokenizer_for(name))).prompt(0)
    return Answer(prompt, tiny.episode([5], [6]), text)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gemma4", "<|channel>thought\n", "\n<channel|>"),
        ("gemma4_v2", "<|channel>thought\n", "<channel|>"),
        ("mistral_large_4", "[THINK]", "[/THINK]"),
        ("inkling", "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
        ("muse_spark", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("glm4_7", "", "</think>"),
    ],
)
def test_rewards_get_the_final_answer_however_reasoning_is_marked(name, start, end):
    prompt = answer_to(name, "").prompt

    def scores(reward, *texts):
        return reward([Answer(prompt, tiny.episode([5], [6]), start + text) for text in texts], Context())

    rows = [{"label": "joy"}, {"label": "anger"}]
    label = built("label", rows, exact=True)
    assert scores(label, f"anger?{end}joy", f"joy?{end}anger", "joy") == [1, 0, 0]
    assert scores(built("label", rows), f"joy?{end}Unsure.") == [0]
    for tags in (["think", "answer"], ["answer"]):
        assert scores(built("format", tags=tags), f"Hm.{end}<answer>joy</answer>", "<answer>joy</answer>") == [1, 0]


def test_the_header_of_an_answer_without_reasoning_is_not_part_of_it():
    assert final_answer(answer_to("gptoss", "<|channel|>final<|message|>joy"), "answer") == "joy"


def test_a_tools_result_follows_a_call_under_a_template_that_stops_only_its_last_turn():
    codec = codec_for(tokenizer_for("olmo3_instruct"))
    turn = Episode((5, codec.tokenizer.eos_token_id), (1,), Stop.TOKEN)
    separator = codec.tokenizer.decode(turn_separator_ids(codec, turn, [result("Wet")]))
    assert separator == "<|im_end|>\n<|im_start|>environment\nWet<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
@pytest.mark.parametrize("train_on", ["all", "assistant"])
def test_think_tags_become_the_templates_own_marks(name, train_on):
    tagged = read(name, [user("Q"), assistant("<think>\nHm.\n</think>\n\nA")], train_on, ["reasoning"])
    assert tagged == read(name, [user("Q"), assistant("A", reasoning_content="Hm.")], train_on, ["reasoning"])


def test_the_header_between_two_assistants_messages_is_not_trained():
    trained, _ = read("olmo3_think", [user("Q"), assistant("A"), assistant("B")])
    assert trained == [trained[0], trained[0].replace("A", "B")]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}"),
        ("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>joy", "joy"),
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", ""),
    ],
)
@pytest.mark.parametrize("before", ["", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"])
def test_only_the_text_of_the_answers_channel_is_the_answer(before, text, answer):
    assert final_answer(answer_to("gptoss", before + text), "answer") == answer
