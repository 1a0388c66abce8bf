import json
import os
from collections import Counter

import datasets
import pytest

from grouptune.core.errors import InputError
from grouptune.data.order import RowOrder
from grouptune.data.settings import DataSettings
from grouptune.data.sources.files import load_table
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job, model_info
from grouptune.trl.rows.tables import table_of

ROWS = [{"text": 'é, "so"\nsad', "label": "NA"}, {"text": "2024-05-01", "label": "007"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'text,label\n"é, ""so""\nsad",NA\n2024-05-01,007\n'


def table(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_table(str(tmp_path / name), **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a[1].JSONL", LINES),
        ("a.jsonl", "\ufeff\n" + LINES.replace("\n", "\r\n \r\n")),
        ("a.json", LINES),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("NA\n", "NA\r\n\r\n,\r\n")),
        ("a.csv", "\n,\n" + CSV.replace(",label", ", label ")),
        ("a.tsv", CSV.replace(",l", "\tl").replace(",N", "\tN").replace(",0", "\t0")),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, content):
    assert list(table(tmp_path, name, content)) == ROWS


def test_json_values_keep_their_types(tmp_path):
    rows = [{"a": 1, "b": "2024-05-01", "c": "x\u2028y"}, {"a": 0.5, "b": "2024-05-02"}, {"a": "one"}]
    content = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert repr(list(table(tmp_path, "a.jsonl", content))) == repr(rows)


def test_text_files_have_a_row_for_each_line_that_is_not_blank(tmp_path):
    rows = table(tmp_path, "a.txt", "one\r\n\r\n two\r\n")
    assert list(rows) == [{"text": "one"}, {"text": " two"}]
    assert rows.place(1).endswith("a.txt, line 3")


def test_parquet_with_class_numbers_gives_their_names(tmp_path):
    features = datasets.Features({"label": datasets.ClassLabel(names=["no", "yes"])})
    datasets.Dataset.from_dict({"label": [1, 0, -1]}, features).to_parquet(tmp_path / "a.parquet")
    assert [row["label"] for row in load_table(str(tmp_path / "a.parquet"))] == ["yes", "no", None]


CALLS = [{"calls": [{"fruit": "banana", "note": None}]}, {"calls": [{"city": "Oslo", "note": "cold"}, None]}]


def test_nulls_that_were_written_are_kept(tmp_path):
    as_json = datasets.Dataset.from_list(CALLS, datasets.Features({"calls": datasets.List(datasets.Json())}))
    as_json.to_parquet(tmp_path / "a.parquet")
    assert list(table(tmp_path, "a.jsonl", "\n".join(map(json.dumps, CALLS)))) == CALLS
    assert list(table(tmp_path, "a.json", json.dumps(CALLS))) == CALLS
    assert list(load_table(CALLS)) == list(load_table(str(tmp_path / "a.parquet"))) == CALLS
    assert list(load_table(datasets.Dataset.from_list(CALLS[:1]))) == CALLS[:1]


def test_nulls_that_arrow_added_are_dropped(tmp_path):
    rows = [{"calls": [{"fruit": "banana"}], "note": None}, {"calls": [{"city": "Oslo"}, None], "note": "cold"}]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "a.parquet")
    streamed = dataset.to_iterable_dataset().map(dict)
    for read in (load_table(str(tmp_path / "a.parquet")), table_of(dataset, "rows"), table_of(streamed, "rows")):
        assert list(read) == rows
        assert read[0]["calls"][0]["city"] is None  # as a reward may ask
        assert read.digest() == load_table(dataset.to_list()).digest()  # as stored runs have it


def test_a_hub_id_goes_to_datasets_with_its_subset_and_split(monkeypatch):
    def load_dataset(name, subset, split):
        return datasets.Dataset.from_list([{"from": f"{name} {subset} {split}"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(load_table("openai/gsm8k", "test", DataSettings(subset="main"))) == [{"from": "openai/gsm8k main test"}]


def test_an_edited_file_is_read_again(tmp_path):
    for value in "12":
        (tmp_path / "a.csv").write_text(f"x\n{value}\n")
        os.utime(tmp_path / "a.csv", (0, 0))
        assert list(load_table(str(tmp_path / "a.csv"))) == [{"x": value}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.jsonl", LINES + '\n{"text": "cut', "line 4: not valid JSON"),
        ("a.jsonl", LINES + "[1]", "line 3: a row must be an object"),
        ("a.json", '[{"text": 1},', "line 1: not valid JSON"),
        ("a.csv", "text,label\na,b\nc,d,e\n", "line 3"),
        ("a.csv", "text,label\na,b,c\nc,d,e\n", "line 2"),
        ("a.csv", 'text,label\n"a,b\nc,d\n', "line 2: unexpected end"),
        ("a.csv", 'text,label\n"a,b\nc "d" e,f\n', "line 2: .*quoted"),
        ("a.csv", "text,label\na,b\nc\n", "line 3: 1 cells"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "text:label\na:b\n", "data.delimiter"),
        ("a.csv", "texts,label\na,b\n", "Did you mean 'texts'"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", (LINES * 500).encode() + b"\xe9", "not UTF-8"),
        ("a.parquet", "text", "cannot be read"),
        ("a.xlsx", "text", "cannot be read"),
        ("a.xls", "text", "unknown kind of file"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("a.csv", "text\na,joy\nb,fear\n", "line 2: 2 cells"),
        ("a.csv", "text,label,\na,b\nc, d,e\n", "line 3: 3 cells"),
        ("a.csv", "sentence,kind\na,b\nc,text\nd,e\n", "no column 'text'"),
        ("a.json", '[\n{"text": "a"},\n]', "line 3: .*a comma after the last item"),
        ("a.jsonl", "// rows\n" + LINES, "line 1: .*a comment"),
        ("a.json", '{"text": ["a", "b"], "label": ["c"]}', "equally long"),
        ("a.json", '{"text": {"0": "a", "1": "b"}, "label": {"0": "c"}}', "'label' has no row '1'"),
        ("a.json", '{"old": [{"text": "a"}], "new": [{"text": "b"}]}', "data.train_split"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        table(tmp_path, name, content).require("text", "the test")


def test_the_real_emotion_set_is_read_whole(real_data):
    rows = load_table(str(real_data.resolve() / "emotion" / "test.jsonl"))
    assert Counter(row["label"] for row in rows).most_common(1) == [("joy", 1858)]
    assert len(rows) == 4962


def test_each_epoch_takes_every_row_once_in_a_new_order():
    order = RowOrder(range(10), per_step=4, seed=0)
    first, second = ([row for step in steps for row in order.rows(step)] for steps in ((1, 2, 3), (4, 5, 6)))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert RowOrder(range(10), 4, seed=0).rows(5) == second[4:8] != RowOrder(range(10), 4, seed=1).rows(5)


def test_balanced_rows_come_equally_from_each_class_and_all_get_a_turn():
    classes = ["common"] * 20 + ["rare"] * 2 + ["other"] * 8
    order = RowOrder(range(30), per_step=6, seed=0, classes=classes)
    for step in range(1, 11):
        assert set(Counter(classes[row] for row in order.rows(step)).values()) == {2}
    assert {row for step in range(1, 11) for row in order.rows(step)} == set(range(30))


@pytest.mark.parametrize(
    "texts",
    [
        ['"I love it', "awful", 'he said "no" to me', '"Wow" he said'],
        ['"I love it', "awful", 'a nail of 5"', "fine"],
        ['"Wow"', 'a nail of 5"'],
    ],
)
@pytest.mark.parametrize("line", ["{}\tx\n", "x\t{}\r\n"])
def test_a_tsv_file_without_quoting_keeps_its_quotes(tmp_path, texts, line):
    rows = table(tmp_path, "a.tsv", "a\tb\n" + "".join(map(line.format, texts)))
    assert [cell for row in rows for cell in row.values() if cell != "x"] == texts


def test_quotes_that_may_join_the_rows_of_a_lone_tsv_column_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.tsv, line 2: a quote opens a cell that ends in a later line"):
        table(tmp_path, "a.tsv", 'text\n"I love it\nawful\na nail of 5"\nfine\n', wanted=["text"])


@pytest.mark.parametrize(("text", "label"), [('text, label\na, "b, c"\n', "b, c"), ("text,label\na, b\n", " b")])
def test_a_space_belongs_to_the_separator_if_the_header_has_it(tmp_path, text, label):
    (tmp_path / "rows.csv").write_text(text)
    assert list(load_table(str(tmp_path / "rows.csv"))) == [{"text": "a", "label": label}]


def test_held_out_rows_are_never_trained_on(project):
    def texts(*overrides):
        recipe = load_recipe(project, ["data.hold_out=2", *overrides])
        recipe = recipe.model_copy(update={"data": recipe.data.model_copy(update={"eval": None})})
        return [{row["text"] for row in table} for table in Job(recipe, model_info(recipe)).tables.values()]

    train, held_out = texts()
    assert (len(train), len(held_out), len(train | held_out)) == (5, 2, 7)
    assert texts("seed=5") == [train, held_out]
    with pytest.raises(InputError, match="leaves none of its 7 rows"):
        texts("data.hold_out=7")
