"""Every part of a row reaches the model, or the run is refused."""

import bz2
import copy
import csv
import gzip
import json
import logging
import lzma
import zipfile
from types import SimpleNamespace

import datasets
import pandas as pd
import pyarrow
import pytest
import tiny
import tiny_vision
from template_sweep import TOOLS, assistant, user
from tiny_agents import FORGETFUL_TEMPLATE, TOOL_TEMPLATE

import grouptune
import grouptune.trl
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.data.images.gold_boxes import read_boxes, with_boxes, write_boxes
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.preferences import MarkedExamples, RankedExamples, RewardExamples
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.settings import DataSettings
from grouptune.data.sources.files import load_table
from grouptune.data.sources.loading import load_tables
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job, model_info

TOKENIZER = tiny.make_tokenizer(TOOL_TEMPLATE)
READERS = {"sft": SupervisedExamples, "dpo": RankedExamples, "reward": RewardExamples, "kto": MarkedExamples}
SAMPLING = {
    "grpo": {"rewards": [{"use": "length"}]},
    "rloo": {"rewards": [{"use": "length"}]},
    "distill": {"distillation": {"teacher": "teacher"}},
}
SYSTEM = {"role": "system", "content": "Be brief."}
Q, GOOD, BAD = user("Capital of Peru?"), assistant("Lima"), assistant("Quito")


def recipe_for(method, source, model="model", **data):
    tables = SAMPLING.get(method, {})
    if method == "given":
        method, tables = "distill", {"distillation": {"teacher": "teacher", "answers": "given"}}
    given = {"method": method, "output_dir": "run", "model": {"name": model}, "data": {"train": source, **data}}
    return load_recipe(given | tables)


def read(method, source, tokenizer=TOKENIZER, **data):
    """All that the method gets of each row."""
    recipe = recipe_for(method, [source] if isinstance(source, dict) else source, **data)
    table = load_tables(recipe.data_request, True, {})["data.train"]
    reader = Examples if method in SAMPLING else READERS.get(method, SupervisedExamples)
    examples = reader(table, recipe.data, Codec(tokenizer, frozenset([tokenizer.eos_token_id])))
    get = getattr(examples, "judged", getattr(examples, "episodes", lambda row: examples.prompt(row).tokens))
    return [get(row) for row in range(len(table))]


def trained(episodes, tokenizer=TOKENIZER):
    return [tokenizer.decode(episode.loss_tokens) for episode in episodes]


PAIR = {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}
TEXTS = {"chosen": "Lima", "rejected": "Quito"}
SHAREGPT = [{"from": "human", "value": Q["content"]}]


@pytest.mark.parametrize("method", ["dpo", "reward"])
@pytest.mark.parametrize(
    "row",
    [
        *({name: Q["content"], **TEXTS} for name in ("question", "instruction", "Question", "input", "query")),
        {"prompt": [Q], "chosen": GOOD, "rejected": BAD},
        {"messages": [Q], **TEXTS},
        {"messages": [Q, GOOD], **TEXTS},
        {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "Lima"},
            "rejected": {"from": "gpt", "value": "Quito"},
        },
        {name: json.dumps(cell) for name, cell in PAIR.items()},
        {"input": json.dumps({"messages": [Q]}), "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"prompt": json.dumps([{"id": 1, **Q}]), **TEXTS},
        {"prompt": Q["content"], "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD], "score_chosen": 9},
    ],
)
def test_every_layout_of_a_pair_gives_the_same_episodes(method, row):
    assert read(method, row) == read(method, PAIR)


@pytest.mark.parametrize("method", ["sft", "given", "grpo"])
@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "prompt": [user("A\n\nB")], "completion": "C"},
        {"system_prompt": "Be brief.", "prompt": "A\n\nB", "completion": "C"},
        {"system": "Be brief.", "instruction": "A", "input": "B", "output": "C"},
        {"system": "Be brief.", "instruction": "A", "context": "B", "response": "C", "category": "open qa"},
        {"system": [{"type": "text", "text": "Be brief."}], "prompt": [user("A\n\nB")], "completion": "C"},
        {
            "system_instruction": "Be brief.",
            "prompt": [user([{"type": "input_text", "text": "A\n\nB"}])],
            "output": "C",
        },
        {"system": "Be brief.", "question": "A\n\nB", "answer": "C"},
        {"system": "Be brief.", "messages": [user("A\n\nB")], "completion": "C"},
        {"prompt": repr([SYSTEM, user("A\n\nB")]), "completion": json.dumps(assistant("C")), "context": "b"},
    ],
)
def test_columns_beside_a_prompt_join_it(method, row):
    assert read(method, row) == read(method, {"prompt": [SYSTEM, user("A\n\nB")], "completion": [assistant("C")]})


@pytest.mark.parametrize("history", [[["Hi", "Yes?"]], '[["Hi", "Yes?"]]', [user("Hi"), assistant("Yes?")]])
def test_a_history_column_gives_the_earlier_turns(history):
    row = {"instruction": "A", "output": "B", "history": history, "system": "Be brief."}
    assert read("sft", row) == read(
        "sft", {"prompt": [SYSTEM, user("Hi"), assistant("Yes?"), user("A")], "completion": "B"}
    )


@pytest.mark.parametrize(
    ("method", "row", "column"),
    [
        ("dpo", {"frage": "Hauptstadt von Peru?", **TEXTS}, "frage"),
        ("reward", {"问题": "秘鲁的首都？", **TEXTS}, "问题"),  # noqa: RUF001
        ("dpo", {"prompt": "Another question", "chosen": [Q, GOOD], "rejected": [Q, BAD]}, "prompt"),
        ("dpo", {**PAIR, "margin": 2}, "margin"),
        ("grpo", {"prompt": "Summarise it.", "context": "A long story."}, "context"),
        ("grpo", {"question": "Which?", "choices": ["red", "blue"]}, "choices"),
        ("grpo", {"question": "Which?", "choices": [7, 8]}, "choices"),
        ("grpo", {"prompt": "Be brief.", "messages": [SYSTEM, Q, GOOD]}, "messages"),
        ("sft", {"question": "Who?", "schema": "CREATE TABLE a", "answer": "SELECT"}, "schema"),
        ("dpo", {"chosen": "It lies in Lima", "rejected": "It lies in Quito", "frage": "Wo ist es?"}, "frage"),
        ("kto", {"prompt": "Q", "completion": "A", "label": True, "input": "more"}, "input"),
        ("sft", {"messages": [SYSTEM, Q, GOOD], "system": "Be rude."}, "system"),
        ("sft", {"messages": [Q], "output": "Lima"}, "output"),
        ("sft", {"prompt": "Q", "completion": "A", "reasoning": "Since B."}, "reasoning"),
        ("sft", {"prompt": "Q", "completion": "A", "weight": 0.5}, "weight"),
        ("sft", {"messages": [Q, GOOD], "audio": "a.wav"}, "audio"),
    ],
)
def test_a_column_that_would_be_lost_is_refused_unless_it_is_ignored(method, row, column):
    with pytest.raises(InputError, match=f"row 1: the column '{column}' does not reach the model.*data.ignore"):
        read(method, row)
    bare = {name: cell for name, cell in row.items() if name != column}
    assert read(method, row, ignore=[column]) == read(method, bare)


def test_a_column_that_only_a_later_row_loses_is_refused():
    rows = [{"messages": [*own, Q, GOOD], "system": "Be rude."} for own in ([], [SYSTEM])]
    with pytest.raises(InputError, match="row 2: the column 'system'"):
        read("sft", rows)


def test_columns_that_only_repeat_the_row_or_describe_it_are_allowed():
    rendered = TOKENIZER.apply_chat_template([Q, GOOD], tokenize=False)
    extra = {"question": "capital of  Peru?", "text": rendered, "weight": 1.0, "id": "a b", "source": "the web"}
    assert read("sft", {"messages": [Q, GOOD], **extra}) == read("sft", {"messages": [Q, GOOD]})
    wholes = {"chosen": "Q: Why? A: So.", "rejected": "Q: Why? A: No."}
    assert read("dpo", {**wholes, "question": "Why?", "source": "the web"}) == read("dpo", wholes)


@pytest.mark.parametrize(
    ("method", "row", "metadata"),
    [
        ("grpo", {"instruction": "Add", "input": "3 4"}, {"text": "### Instruction: Add ### Input: 3 4 ### Response:"}),
        ("grpo", {"prompt": Q["content"]}, {"messages": [Q, GOOD, user("And of Chile?")]}),
        ("sft", {"prompt": "Q", "completion": "A"}, {"document": "manual.pdf", "weight": "12 kg", "history": "[]"}),
        ("sft", {"text": "A transcript."}, {"video": "talk.mp4"}),
        ("dpo", {"chosen": "Q: Why is it so? A: So.", "rejected": "Q: Why is it so? A: No."}, {"kind": "open qa"}),
    ],
)
def test_ordinary_metadata_changes_nothing(method, row, metadata):
    assert read(method, row | metadata) == read(method, row)


@pytest.mark.parametrize("column", ["system", "history", "input"])
def test_a_column_that_would_join_the_prompt_is_refused_if_a_template_leaves_it_out(column):
    row, templates = {"instruction": "A", "output": "B"}, {"prompt": "{instruction}", "completion": "{output}"}
    with pytest.raises(InputError, match=f"the column '{column}' does not reach the model"):
        read("sft", row | {column: "More."}, **templates)
    assert read("sft", row | {column: "", "context": "Left out on purpose."}, **templates) == read("sft", row)


@pytest.mark.parametrize("columns", [("question", "answer"), ("instruction", "output")])
def test_the_cells_of_every_known_layout_are_checked(columns):
    good, error, garbled = (dict(zip(columns, ("Q", answer), strict=True)) for answer in ("A", "#N/A", "\frac{1}{2}"))
    assert read("sft", [error, good]) == read("sft", good)
    with pytest.raises(InputError, match=f"row 2: '{columns[1]}' holds a backspace or a form feed"):
        read("sft", [good, garbled])


def test_anthropics_blocks_and_schemas_mean_the_same_as_openais():
    schema, call = {"type": "object", "properties": {"city": {"type": "string"}}}, {"id": "c", "name": "weather"}
    blocks = [{"type": "text", "text": "Wait."}, {"type": "tool_use", **call, "input": {"city": "Oslo"}}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Wet."}]}
    given = [Q, assistant(blocks), user([result]), GOOD]
    usual = [Q, CALLING | {"content": "Wait."}, {"role": "tool", "content": "Wet."}, GOOD]
    assert read("sft", {"messages": given, "tools": [{"name": "weather", "input_schema": schema}]}) == read(
        "sft", {"messages": usual, "tools": [{"name": "weather", "parameters": schema}]}
    )
    with pytest.raises(InputError, match="would not get an assistant's reasoning"):
        read("sft", {"messages": [Q, assistant([{"type": "thinking", "thinking": "Hm."}, blocks[0]])]})


def test_a_column_that_the_users_reward_may_read_only_gets_a_warning(caplog):
    recipe = recipe_for("grpo", [{"prompt": "Q", "input": "3 4"}]).model_dump(exclude_unset=True)
    recipe |= {"data": {"train": [{"prompt": "Q", "input": "3 4"}]}, "rewards": [{"use": lambda **_: [0]}]}
    assert len(load_tables(load_recipe(recipe).data_request, True, {})["data.train"]) == 1
    assert "the column 'input' does not reach the model" in caplog.text


TURNS = [assistant("Which Peru?"), user("The country."), GOOD]


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, FORGETFUL_TEMPLATE], ids=["keeping", "rewriting"])
def test_only_the_assistants_turns_of_a_preferred_answer_are_trained(template):
    tokenizer = tiny.make_tokenizer(template)
    [row] = read("dpo", {**PAIR, "chosen": TURNS}, tokenizer)
    [marked] = read("kto", {"prompt": [Q], "completion": TURNS, "label": 1}, tokenizer)
    assert marked.episodes == row.episodes[:1]
    assert list(row.episodes[0].tokens) == tokenizer.apply_chat_template([Q, *TURNS], return_dict=False)
    text = trained(row.episodes, tokenizer)[0].replace("<think></think>", "")
    assert text.replace("\n", "") == "Which Peru?<|im_end|>Lima<|im_end|>"


def test_a_preferred_answer_whose_earlier_reasoning_the_template_drops_is_refused():
    turns = [assistant("<think>Hm.</think>Which?"), *TURNS[1:]]
    with pytest.raises(InputError, match="drops a part of an earlier turn of 'chosen'"):
        read("dpo", {**PAIR, "chosen": turns}, tiny.make_tokenizer(FORGETFUL_TEMPLATE))


def test_kto_reads_labelled_chats_and_sft_leaves_the_bad_ones_out(caplog):
    rows = [{"messages": [Q, BAD], "label": False}, {"messages": [Q, GOOD], "label": True}]
    usual = [{"prompt": [Q], "completion": row["messages"][1:], "label": row["label"]} for row in rows]
    assert read("kto", rows) == read("kto", usual)
    assert [row.is_good for row in read("kto", rows)] == [False, True]
    for method in ("sft", "given"):
        assert read(method, rows) == read(method, {"messages": [Q, GOOD]})
        assert read(method, usual) == read(method, usual[1:])
    assert "1 of 2 rows are left out because their 'label' is false" in caplog.text


def test_sft_asks_what_a_label_of_0_means_and_leaves_classes_alone():
    rows = [{"prompt": "Q", "completion": "A", "label": label} for label in (1, 0, 2)]
    with pytest.raises(InputError, match=r"row 2: 'label' is 0.*data\.ignore"):
        read("sft", rows[:2])
    assert len(read("sft", rows)) == 3
    assert len(read("sft", [{"prompt": "Q", "completion": str(label), "label": label} for label in (True, False)])) == 2
    with pytest.raises(InputError, match="row 2: 'label' is 'bad'"):
        read("sft", [{"messages": [Q, GOOD], "label": label} for label in ("good", "bad")])
    assert len(read("sft", rows[:2], ignore=["label"])) == len(read("sft", rows[:2], completion="{label}")) == 2


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}])
@pytest.mark.parametrize("train_on", ["auto", "assistant"])
def test_a_message_that_is_marked_off_is_context_without_loss(flag, train_on):
    chat = [Q, BAD | flag, user("No."), GOOD]
    [[episode]] = read("sft", {"messages": chat}, train_on=train_on)
    assert list(episode.tokens) == TOKENIZER.apply_chat_template(chat, return_dict=False)
    assert trained([episode]) == ["Lima<|im_end|>\n"]
    assert read("sft", {"prompt": [Q], "completion": chat[1:]}, train_on=train_on) == [[episode]]
    assert read("dpo", {**PAIR, "chosen": chat[1:]})[0].episodes[0] == episode


def test_other_weights_of_a_message_change_nothing_or_are_refused():
    plain = read("sft", {"messages": [Q, GOOD]})
    assert read("sft", {"messages": [Q, GOOD | {"weight": 1}]}) == plain
    with pytest.raises(InputError, match=r"'weight': 0\.5, but it can only be trained or not"):
        read("sft", {"messages": [Q, GOOD | {"weight": 0.5}]})
    assert read("sft", {"messages": [Q, GOOD | {"weight": 0.5}]}, ignore=["weight"]) == plain
    with pytest.raises(InputError, match="'train' in a part of its content"):
        read("sft", {"messages": [Q, assistant([{"type": "text", "text": "Lima", "train": False}])]})
    with pytest.raises(InputError, match="contradicts"):
        read("sft", {"messages": [Q, BAD | {"weight": 0}, Q, GOOD]}, train_on="all")


def test_reasoning_is_trained_turn_by_turn_if_the_template_drops_it_from_a_whole_chat():
    tokenizer = tiny.make_tokenizer(FORGETFUL_TEMPLATE)
    row = {"messages": [Q, assistant("<think>Hm.</think>Quito"), user("No."), assistant("<think>Oh.</think>Lima")]}
    [episodes] = read("sft", row, tokenizer)
    assert trained(episodes, tokenizer) == [f"{message['content']}<|im_end|>\n" for message in row["messages"][1::2]]


def test_padding_in_a_tokenized_row_is_neither_read_nor_trained():
    padded = {"input_ids": [0, 9, 8, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}
    assert read("sft", padded) == read("sft", {"input_ids": [9, 8, 7]})


def test_the_literal_layout_infers_nothing():
    assert read("dpo", {"question": "Q", **TEXTS}, layout="literal") == read("dpo", TEXTS)
    row = {"messages": [Q, BAD | {"weight": 0}], "system": "S", "label": False, "context": "C"}
    assert read("sft", row, layout="literal") == read("sft", {"messages": [Q, BAD]})
    for layout in ("literal", "trl"):
        assert "The country." in trained(read("dpo", {**PAIR, "chosen": TURNS}, layout=layout)[0].episodes)[0]


CALLING = assistant(
    "", tool_calls=[{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
)
HISTORY = [SYSTEM, user("Rain?"), CALLING, {"role": "tool", "content": "Wet."}, assistant("Yes."), Q]
FULL_ROWS = {
    "prompts": {"prompt": HISTORY, "tools": TOOLS},
    "columns": {"system": "Be brief.", "instruction": "A", "input": "B", "history": [["C", "D"]]},
    "chat": {"messages": [*HISTORY[1:], GOOD | {"weight": 1}], "tools": TOOLS, "system": "Be brief.", "label": True},
    "alpaca": {"system": "S", "instruction": "A", "input": "B", "output": "C", "weight": 1, "label": True},
    "pair": {"prompt": HISTORY, "chosen": TURNS, "rejected": BAD, "tools": TOOLS, "margin": 0},
    "openai": {
        "input": {"messages": HISTORY, "tools": TOOLS},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "ranked": {"system": "S", "question": "Q", "ranked": ["A", "B", "C"]},
}
USES = {
    **dict.fromkeys(SAMPLING, ("prompts", "columns")),
    **dict.fromkeys(["sft", "given", "kto"], ("chat", "alpaca")),
    **dict.fromkeys(["dpo", "reward"], ("pair", "openai", "ranked")),
}


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))
    elif path[-2:] != (0, "type"):  # the one kind of tool and of call that there is
        yield path


@pytest.mark.parametrize(("method", "name"), [(method, name) for method, names in USES.items() for name in names])
def test_changing_any_one_field_changes_what_is_learned_or_is_refused(method, name):
    row, unnoticed = FULL_ROWS[name], []
    original = read(method, [row, row])
    assert read(method, [row, row | {"id": 7, "source": "the web"}]) == original
    for *parents, key in leaves(row):
        owner = changed = copy.deepcopy(row)
        for parent in parents:
            owner = owner[parent]
        old = owner[key]
        owner[key] = old + "x" if isinstance(old, str) else not old if isinstance(old, bool) else 1 - old
        try:
            unnoticed += [(*parents, key)] * (read(method, [row, changed]) == original)
        except InputError as error:
            assert "row 2: " in str(error)  # noqa: PT017
    assert len(list(leaves(row))) >= 5
    assert not unnoticed


def photo_episode(photo_project, row, **data):
    recipe = recipe_for("sft", [row], str(photo_project.with_name("model")), **data)
    return Job(recipe, model_info(recipe)).tasks[""].first_row_episodes()


def test_each_picture_goes_to_its_mark(photo_project):
    first, second = tiny_vision.photo(0), tiny_vision.photo(1)
    marked = [user("<image>Is it red?"), assistant("No."), user("And <image> here?"), assistant("An <image> tag.")]
    text, image = (lambda words: {"type": "text", "text": words}), (lambda photo: {"type": "image", "image": photo})
    parts = [user([image(first), text("Is it red?")]), marked[1], user([text("And "), image(second), text(" here?")])]
    found = photo_episode(photo_project, {"messages": marked, "images": [first, second]})
    assert found == photo_episode(photo_project, {"messages": [*parts, marked[3]]})
    for images in ([first], [first] * 3, []):
        with pytest.raises(InputError, match=f"places for 2 images.*the row has {len(images)}"):
            photo_episode(photo_project, {"messages": marked, "images": images})


@pytest.mark.parametrize("form", [list, json.dumps])
def test_the_classes_of_gold_boxes_are_taught_and_survive_augmentation(form):
    cell = form([{"bbox": [0, 0, 5, 10], "label": "cat (tabby)"}, {"bbox": [5, 0, 10, 10], "label": "dog"}])
    boxes, image = read_boxes(cell, "xyxy", (10, 10)), SimpleNamespace(size=(10, 10), frame=(100, 100))
    expected = [{"bbox_2d": [50, 0, 100, 100], "label": "cat (tabby)"}, {"bbox_2d": [0, 0, 50, 100], "label": "dog"}]
    assert json.loads(write_boxes(with_boxes(cell, boxes[::-1], "xyxy"), boxes[::-1], image, True)) == expected
    columns = {"bbox": [[5, 0, 10, 10], [0, 0, 5, 10]], "category": ["cat (tabby)", "dog"]}
    assert json.loads(write_boxes(columns, boxes[::-1], image, True)) == expected
    assert write_boxes(columns | {"category": [3, 4]}, boxes, image, True) == "[[0, 0, 50, 100], [50, 0, 100, 100]]"


ROWS = [{"prompt": [user("cats")], "completion": "é"}, {"prompt": [user("dogs")], "completion": "b"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.bz2", "a.jsonl.xz", "a.jsonl.zst", "a.csv.zip", "a.CSV.GZ"])
def test_a_compressed_file_gives_the_same_rows(tmp_path, name):
    content = pd.DataFrame(ROWS).to_csv(index=False).encode() if "csv" in name.lower() else LINES
    zstd = lambda data: pyarrow.compress(data, "zstd", asbytes=True)  # noqa: E731
    if compress := {"gz": gzip.compress, "z2": bz2.compress, "xz": lzma.compress, "st": zstd}.get(name.lower()[-2:]):
        (tmp_path / name).write_bytes(compress(content))
    else:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("a.csv", content)
    assert read("sft", str(tmp_path / name)) == read("sft", ROWS)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-12])
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        read("sft", str(tmp_path / name))


def test_a_chat_in_a_csv_cell_is_a_chat(tmp_path):
    with (path := tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([ROWS[0], *([json.dumps(row["prompt"]), row["completion"]] for row in ROWS)])
    assert read("grpo", str(path)) == read("grpo", str(path), prompt="{prompt}") == read("grpo", ROWS)
    with pytest.raises(InputError, match="row 1: 'prompt' starts like a list of messages, but is not valid JSON"):
        read("grpo", {"prompt": '[{"role": "user", "content": "cats}]'})
    for answer in ('[{"role": "admin", "content": "a JSON answer"}]', '{"role": "user", "name": "Ada"}'):
        assert trained(read("sft", {"prompt": "Q", "completion": answer})[0]) == [f"{answer}<|im_end|>"]


@pytest.mark.parametrize("column", [None, "reward_model.ground_truth"])
def test_a_reward_finds_verls_gold_answer(tmp_path, model_folder, column):
    row = {"data_source": "gsm8k", "prompt": [Q], "reward_model": {"style": "rule", "ground_truth": "18"}}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    recipe = {"output_dir": "o", "model": {"name": model_folder}, "data": {"train": str(tmp_path / "a.parquet")}}
    recipe = load_recipe(recipe | {"rewards": [{"use": "match"} | ({"column": column} if column else {})]})
    assert Job(recipe, model_info(recipe)).tables["data.train"][0][column or "answer"] == "18"


@pytest.mark.parametrize(
    ("row", "is_plain"),
    [
        ({"prompt": "Q", "completion": "A"}, True),
        ({"text": "Q A"}, True),
        ({"prompt": json.dumps([Q]), "completion": "A"}, False),
        ({"prompt": "Q", "completion": "A", "system": "S"}, False),
        ({"question": "Q", "answer": "A"}, False),
    ],
)
def test_a_run_records_whether_its_prompts_were_chats(model_folder, row, is_plain):
    recipe = recipe_for("sft", [row], model_folder)
    assert Job(recipe, model_info(recipe)).has_plain_prompts() == is_plain


def test_a_chats_last_answer_can_be_a_rewards_gold(model_folder):
    recipe = {"output_dir": "o", "model": {"name": model_folder}, "data": {"train": [{"messages": [Q, GOOD]}]}}
    recipe = load_recipe(recipe | {"rewards": [{"use": "match", "column": "completion"}]})
    row = Job(recipe, model_info(recipe)).tables["data.train"][0]
    assert (row["prompt"], row["completion"]) == ([Q], "Lima")


def test_a_list_of_files_is_one_table_that_trains_and_resumes(project):
    (folder := project.with_name("more")).mkdir()
    (folder / "b.csv").write_text("Text,label\nextra,x\n")
    recipe, files = project.with_stem("sft"), 'data.train=["train.jsonl", "more/b.csv"]'
    table = load_tables(load_recipe(recipe, [files]).data_request, True, {})["data.train"]
    assert (len(table), table[7], table.folder_of(7)) == (8, {"text": "extra", "label": "x"}, folder)
    assert table.place(7).endswith("b.csv, line 2")
    run = grouptune.train(recipe, files, "run.steps=1").model_dir.parent
    grouptune.train(run, "run.steps=2")
    assert json.loads((run / "trainer_state.json").read_text())["global_step"] == 2


def test_files_of_different_layouts_can_be_listed_together(tmp_path):
    rows = [{"messages": [Q, GOOD]}, {"prompt": [Q], "completion": "Quito"}]
    for number, row in enumerate(rows):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps(row))
    assert read("sft", [str(tmp_path / f"{n}.jsonl") for n in (0, 1)]) == [read("sft", row)[0] for row in rows]


def held_out(method, train, rows, **data):
    tables = load_tables(recipe_for(method, train, eval=rows, **data).data_request, True, {})
    return list(tables.get("data.eval", ()))


def test_held_out_rows_that_are_trained_on_are_counted_and_left_out(caplog):
    train = [{"id": n, "prompt": f"Q{n}", "completion": "A"} for n in range(4)]
    rows = [{"prompt": "Q1 ", "completion": "a"}, {"prompt": "Q9", "completion": "A"}, train[3] | {"id": 8}]
    assert held_out("sft", train, rows) == held_out("grpo", train, rows) == [rows[1]]
    assert "2 of the 3 held-out rows are among the training rows of this run" in caplog.text
    assert held_out("sft", train, rows, eval_trained_rows=True) == rows
    assert held_out("grpo", [{"messages": [user("Q1"), GOOD]}], rows[:2]) == [rows[1]]


def test_a_question_that_many_rows_share_does_not_make_them_one_row():
    jokes = [{"prompt": "Tell a joke.", "completion": text} for text in "abc"]
    assert held_out("sft", jokes[:2], jokes[1:]) == jokes[2:]
    stories = [{"prompt": [SYSTEM | {"content": text}, user("Summarise it.")]} for text in "abc"]
    assert held_out("grpo", stories[:2], stories[1:]) == stories[2:]


def test_endless_rows_that_repeat_a_held_out_file_are_refused():
    def rows(seed):
        return {"prompt": f"Q{seed % 10}"}

    with pytest.raises(InputError, match=r"row 2 is among the first rows of the function .*data\.train_rows"):
        held_out("grpo", rows, [{"prompt": "Q"}, {"prompt": "Q3"}])
    assert held_out("grpo", rows, [{"prompt": "Q"}, {"prompt": "Q3"}], train_rows=20) == [{"prompt": "Q"}]
    assert len(held_out("grpo", rows, rows, eval_rows=5)) == 5


def test_a_whole_copy_trains_without_a_held_out_score(project, caplog):
    recipe = project.with_stem("sft")
    with pytest.raises(InputError, match="keep_best needs held-out rows"):
        grouptune.train(recipe, "data.eval=train.jsonl", "run.keep_best=eval_loss")
    run = grouptune.train(recipe, "data.eval=train.jsonl").model_dir.parent
    assert "7 of the 7 held-out rows" in caplog.text
    assert "eval_" not in json.dumps(json.loads((run / "trainer_state.json").read_text())["log_history"])
    with pytest.raises(InputError, match="nothing to score"):
        grouptune.evaluate(run)
    assert grouptune.evaluate(run, "data.eval_trained_rows=true")["eval_loss"] > 0


def test_a_script_is_told_how_many_of_its_evaluation_rows_it_trains_on(model_folder, tmp_path, caplog):
    rows = [{"messages": [user(text), GOOD], "label": text != "c"} for text in "abcd"]
    config = grouptune.trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=1, save_strategy="no")
    grouptune.trl.SFTTrainer(model_folder, config, train_dataset=rows[:3], eval_dataset=rows[1::2]).train()
    assert "1 of 3 rows are left out because their 'label' is false" in caplog.text
    assert "1 of the 2 held-out rows are among the training rows of this run" in caplog.text


def test_a_slow_pass_over_the_rows_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr("grouptune.data.sources.table.FIRST_REPORT", -1)
    with caplog.at_level(logging.INFO, "grouptune"):
        assert list(load_table(ROWS).indices()) == [0, 1]
    assert [record.message for record in caplog.records] == ["the list of rows: tokenizing: 1 of 2 rows"]


def test_a_rows_own_schema_of_a_tool_is_the_one_that_is_shown():
    examples = Examples(load_table([{"prompt": [Q], "tools": TOOLS}]), DataSettings(), Codec(TOKENIZER, frozenset()))
    derived = copy.deepcopy(TOOLS[0])
    derived["function"]["description"] = "From a docstring."
    assert examples.opening(0, [], [derived]).tokens == examples.prompt(0).tokens
