"""Chat rows as users have them, through recipes, scripts and `check`."""

import json

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from template_sweep import CHATS, TOOLS, assistant, user
from tiny_agents import FORGETFUL_TEMPLATE, TOOL_TEMPLATE, Stage, script
from typer.testing import CliRunner

import grouptune.trl
from grouptune.commands import app
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.supervised import SupervisedExamples, truncate
from grouptune.data.settings import DataSettings
from grouptune.data.sources.files import load_table
from grouptune.data.sources.generated import EndlessTable, SeededRows

TOKENIZER = tiny.make_tokenizer(TOOL_TEMPLATE)
PLAIN = {"use_cpu": True, "bf16": False, "max_steps": 1, "save_strategy": "no"}


def episodes(source, tokenizer=TOKENIZER, **settings):
    codec = Codec(tokenizer, frozenset([tokenizer.eos_token_id]))
    return SupervisedExamples(load_table(source), DataSettings(**settings), codec).episodes(0)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("column", ["conversations", "messages"])
@pytest.mark.parametrize("keys", [("from", "value"), ("role", "content")])
def test_sharegpt_rows_are_the_usual_chat(column, keys):
    function = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    turns = [("Human", "Rain?"), ("function_call", function), ("observation", "Drizzle"), ("gpt", "Yes.")]
    row = {column: [dict(zip(keys, turn, strict=True)) for turn in turns], "tools": json.dumps(TOOLS)}
    [episode] = episodes([row], train_on="assistant")
    assert list(episode.tokens) == TOKENIZER.apply_chat_template(CHATS["tool call"], tools=TOOLS, return_dict=False)
    assert TOKENIZER.decode(episode.loss_tokens) == f"<call>{function}</call><|im_end|>\nYes.<|im_end|>\n"


def test_a_rendered_text_column_is_preferred_to_the_conversations_beside_it():
    [episode] = episodes([{"conversations": [{"from": "human", "value": "Q"}], "text": "T"}])
    assert TOKENIZER.decode(episode.tokens) == "T<|im_end|>"


def test_a_role_is_refused_unless_the_template_names_it():
    rows = [{"messages": [{"role": "narrator", "content": "Once"}, user("Q"), assistant("A")]}]
    with pytest.raises(InputError, match=r"row 1: message 1 has the role 'narrator'"):
        episodes(rows)
    knowing = tiny.make_tokenizer(TOOL_TEMPLATE.replace("message.role", "'N' if message.role == 'narrator' else 'X'"))
    assert knowing.decode(episodes(rows, knowing)[0].tokens).startswith("<|im_start|>N\nOnce")


def calling(arguments):
    return {"messages": [user("Q"), assistant(tool_calls=[{"function": {"name": "buy", "arguments": arguments}}])]}


@pytest.mark.parametrize("form", ["text", "file", "arrow"])
def test_only_the_nulls_that_arrow_added_are_dropped(tmp_path, form):
    arguments = {"fruit": "banana"} if form == "arrow" else {"fruit": "banana", "note": None, "more": [{"a": None}]}
    sources = {
        "text": lambda: Dataset.from_list([calling(json.dumps(arguments))]),
        "file": lambda: write_rows(tmp_path / "rows.jsonl", [calling(arguments)]),
        "arrow": lambda: Dataset.from_list([calling(arguments), calling({"note": "ripe"})]),
    }
    assert f'"arguments": {json.dumps(arguments)}}}' in TOKENIZER.decode(episodes(sources[form]())[0].tokens)


def test_an_added_token_in_a_plain_prompts_value_is_one_token():
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.add_tokens(["<|price|>"], special_tokens=True)
    [episode] = episodes([{"text": "<|price|>", "completion": "A"}], tokenizer, prompt="Q{text}")
    assert tokenizer.convert_ids_to_tokens(list(episode.tokens)) == ["Q", "<|price|>", "A", "<|im_end|>"]


def first_loss(library, model, folder, rows, tokenizer=TOKENIZER, **options):
    args = library.SFTConfig(str(folder / library.__name__), **PLAIN, **options)
    return library.SFTTrainer(model, args, None, Dataset.from_list(rows), None, tokenizer).train().training_loss


@pytest.mark.parametrize("columns", [{"prompt": "Q", "completion": "A"}, {}])
def test_a_completion_mask_counts_when_it_does_in_trl(model_folder, tmp_path, columns):
    rows = [{**columns, "input_ids": [9, 8, 7, 6, 5], "completion_mask": [0, 0, 0, 1, 1]}]
    ours, theirs = (first_loss(library, model_folder, tmp_path, rows) for library in (grouptune.trl, trl))
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("completion_only_loss", [None, False])
def test_tools_are_rendered_with_assistant_only_loss(model_folder, tmp_path, completion_only_loss):
    rows = [{"prompt": [user("Q")], "completion": [assistant("A")], "tools": TOOLS}]
    options = {"assistant_only_loss": True, "completion_only_loss": completion_only_loss}
    prompt = TOKENIZER.apply_chat_template([user("Q")], tools=TOOLS, add_generation_prompt=True, return_dict=False)
    expected = tiny.stock_logprobs(tiny.make_model(), [tiny.episode(prompt, TOKENIZER.encode("A<|im_end|>\n"))])
    loss = first_loss(grouptune.trl, model_folder, tmp_path, rows, **options)
    assert loss == pytest.approx(-expected.mean().item(), abs=1e-4)


def test_the_trainers_model_stops_at_the_end_of_a_new_templates_turn(tmp_path):
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.eos_token = "<|endoftext|>"
    base = tiny.save_model(tmp_path / "base", tokenizer=tokenizer, eos_token_id=0)
    (template := tmp_path / "chat.jinja").write_text(tiny.CHAT_TEMPLATE)
    options = {**PLAIN, "max_steps": 15, "learning_rate": 0.02, "chat_template_path": str(template)}
    rows = [{"prompt": [user("Q")], "completion": [assistant("A")]}]
    trainer = grouptune.trl.SFTTrainer(base, grouptune.trl.SFTConfig(str(tmp_path / "run"), **options), None, rows)
    trainer.train()
    prompt = trainer.processing_class.apply_chat_template([user("Q")], add_generation_prompt=True, return_dict=False)
    written = trainer.model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :]
    assert tokenizer.decode(written) == "A<|im_end|>"


def check(recipe, *overrides):
    result = CliRunner().invoke(app, ["check", str(recipe), *overrides])
    assert result.exit_code == 0, result.output
    return result


def test_check_marks_the_trained_tokens_and_names_what_is_left_out(tmp_path):
    model = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(FORGETFUL_TEMPLATE))
    chat = [user("⟦<|im_end|>"), assistant("<think>R</think>A"), user("Q"), assistant("B", mood="calm")]
    rows = [{"messages": chat, "source": "web"}] * 2 + [{"messages": CHATS["plain"]}]
    write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "sft.toml").write_text(
        f'method = "sft"\noutput_dir = "run"\nmodel.name = {json.dumps(model)}\n'
        'data = { train = "rows.jsonl", train_on = "assistant" }'
    )
    result = check(tmp_path / "sft.toml")
    shown = result.stdout.replace("\n    | ", "\n")
    assert "\\u27e6<|im_end|><|im_end|>\n<|im_start|>assistant\n⟦<think>R</think>A<|im_end|>\n⟧\nand apart" in shown
    assert "A<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦<think></think>B<|im_end|>\n⟧" in shown
    assert "has them: <|im_end|>\nColumns that do not reach the model: 'source'\n" in shown
    for output in (shown, result.stderr):  # the warning that training gives too
        assert "Left out of 2 of 3 rows" in output
        assert "line 1: the field 'mood'" in output


def test_check_marks_a_sampled_answer(project, monkeypatch):
    script(monkeypatch, "x")
    shown = check(project).stdout
    assert "<|im_start|>assistant\n    | ⟦x<|im_end|>⟧" in shown
    assert "(rewards, environments and agents can read them): 'label'" in shown


def test_a_tag_between_the_answer_and_the_end_of_its_turn_neither_stops_sampling_nor_reaches_rewards(
    project, monkeypatch
):
    closing = "{{ '<|done|>' if message.role == 'assistant' }}<|im_end|>"
    tokenizer = tiny.make_tokenizer(tiny.CHAT_TEMPLATE.replace("<|im_end|>", closing))
    tokenizer.add_tokens(["<|done|>"], special_tokens=True)
    model = tiny.save_model(project.parent / "model", tokenizer=tokenizer)
    script(monkeypatch, tokenizer.encode("x<|done|><|im_end|>"))
    answer = Stage(project, f"model.name={model}").collect().samples[0].answers[0]
    assert (answer.text, answer.length) == ("x", 3)


def examples_of(source, tokenizer=TOKENIZER, **settings):
    codec = Codec(tokenizer, frozenset([tokenizer.eos_token_id]))
    return SupervisedExamples(load_table(source), DataSettings(**settings), codec)


def test_a_row_without_end_may_have_something_left_out():
    row = {"messages": [{**user("Q"), "mood": "calm"}, assistant("A")]}
    examples = examples_of(EndlessTable("rows", SeededRows("rows", lambda seed: row, 0), kept=range(2)))
    assert examples.episodes(2) == examples.episodes(0)
    assert examples.left_out.describe()[0].startswith("Left out of 1 of 2 rows")


@pytest.mark.parametrize("settings", [{}, {"train_on": "assistant"}, {"layout": "trl"}])
def test_a_tools_result_in_a_completion_is_trained_only_in_trls_layout(settings):
    [episode] = episodes([{"prompt": CHATS["tool call"][:1], "completion": CHATS["tool call"][1:]}], **settings)
    assert ("Drizzle" in TOKENIZER.decode(episode.loss_tokens)) == ("layout" in settings)


def test_an_assistants_message_that_starts_the_chat_is_warned_of():
    examples = examples_of([{"messages": [assistant("Hi"), user("Q"), assistant("A")]}], train_on="assistant")
    assert TOKENIZER.decode(examples.episodes(0)[0].loss_tokens) == "A<|im_end|>\n"
    assert examples.left_out.describe()[0].endswith("starts the chat, because no prompt comes before it.")


@pytest.mark.parametrize("own", [[], [{"from": "system", "value": "Own."}]])
def test_sharegpts_system_column_is_the_system_message_of_a_chat_without_one(own):
    turns = [*own, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    examples = examples_of([{"conversations": turns, "system": "Column."}])
    expected = [{"role": "system", "content": "Own." if own else "Column."}, user("Q"), assistant("A")]
    assert examples.episodes(0) == episodes([{"messages": expected}])
    assert examples.unread_columns() == ["system"] * len(own)


def test_the_roles_developer_and_function_are_system_and_tool():
    usual = [{"role": "system", "content": "Hurry."}, *CHATS["tool call"]]
    other = [{**m, "role": {"system": "developer", "tool": "function"}.get(m["role"], m["role"])} for m in usual]
    assert episodes([{"messages": other}]) == episodes([{"messages": usual}])


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, FORGETFUL_TEMPLATE], ids=["keeping", "forgetful"])
def test_turns_beyond_the_length_limit_are_not_tokenized_and_change_nothing(template):
    chat = [user("Q"), assistant("<think>" + "hm " * 30 + "</think>A")] * 12
    examples = examples_of([{"messages": chat}], tiny.make_tokenizer(template), train_on="assistant")
    whole = examples.episodes(0)
    for limit in (40, 90, 150):
        cut = [truncate(episode, limit) for episode in whole]
        assert examples.episodes(0, limit) == [episode for episode in cut if episode.loss_positions]
    assert len(examples.uncut_episodes(0, 40)[-1].tokens) < len(whole[-1].tokens)
