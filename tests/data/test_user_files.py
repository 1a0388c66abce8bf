"""Files as spreadsheets, pandas and people save them, read for a recipe."""

import json
import logging
from datetime import datetime

import openpyxl
import pandas as pd
import pytest

from grouptune.core.errors import InputError
from grouptune.data.sources.files import load_table
from grouptune.data.sources.loading import load_source, load_tables
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job, model_info

ROWS = [{"text": "Well, café", "label": "NA"}, {"text": "so, so", "label": "007"}]
CSV = 'text,label\n"Well, café",NA\n"so, so",007\n'
SEMICOLONS = "text;label\nWell, café;NA\nso, so;007\n"
FRAME = pd.DataFrame(ROWS)


@pytest.fixture
def read(project):
    def read(name, content=None, *overrides):
        if content is not None:
            project.with_name(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_source(load_recipe(project, [f"data.train={name}", *overrides]).data_request, "train")

    return read


@pytest.fixture
def warnings_for(project, caplog):
    def warnings_for(name, content, *overrides):
        project.with_name(name).write_text(content, encoding="utf-8")
        recipe = load_recipe(project, [f"data.train={name}", *overrides])
        Job(recipe, model_info(recipe))
        return "\n".join(record.message for record in caplog.records if record.levelno == logging.WARNING)

    return warnings_for


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    "content",
    [
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|"),
        SEMICOLONS.replace(";", "; "),
        "sep=:\n" + SEMICOLONS.replace(";", ":"),
        CSV.replace("text,label", "Text, LABEL ").replace('",', '", '),
        "My data\n" + CSV,
        "Text\n" + CSV,
        "Reviews, May\n" + SEMICOLONS,
        "Exported,2024-05-01\nBy,me\n" + CSV,
        "My data,\n,\n" + CSV,
        f"```csv\n{CSV}```\n",
        CSV.replace("NA\n", "NA\ntext,label\n"),
        CSV.replace("NA\n", 'NA\n\ufeff"Text","Label"\n'),
        "My data\n" + CSV.replace("NA\n", "NA\nMy data\ntext,label\n"),
        CSV.replace("NA\n", "NA\n,,,,\n"),
        CSV.replace("NA\n", "NA,,\n"),
        CSV.replace("label\n", "label,\n"),
    ],
)
def test_a_csv_file_with_one_reading_gives_the_clean_rows(read, content, caplog):
    assert list(read("a.csv", content)) == ROWS
    assert not [record for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Report\nq;a\n1;2, 3\n4;5\n", [{"q": "1", "a": "2, 3"}, {"q": "4", "a": "5"}]),
        ("q;a, EUR\n1;2\n4;5\n", [{"q": "1", "a, EUR": "2"}, {"q": "4", "a, EUR": "5"}]),
        ("Exported,today\nquestion,answer\na,b\n", [{"question": "a", "answer": "b"}]),
        ("q\nHi; you\nno\nyes\n", [{"q": "Hi; you"}, {"q": "no"}, {"q": "yes"}]),
        ("q\n" + "no\n" * 60 + "Hi, you\n", [{"q": "no"}] * 60 + [{"q": "Hi, you"}]),
        (",q\n0,x\n1,y\n", [{"column 1": "0", "q": "x"}, {"column 1": "1", "q": "y"}]),
    ],
    ids=["title", "two separators", "known names", "one column", "a late comma", "pandas' index"],
)
def test_a_header_without_a_wanted_name_is_found_by_its_shape(read, content, rows):
    assert list(read("a.csv", content)) == rows


def test_a_row_is_named_by_its_line_and_line_ends_inside_cells_make_no_difference(read):
    table = read("a.csv", 'Title\r\ntext,label\r\n"a\r\nb",x\r\n\r\nc,y\r\n')
    assert (table[0]["text"], table.place(0)[-6:], table.place(1)[-6:]) == ("a\nb", "line 3", "line 6")
    stored = load_table([{"text": "a\r\nb", "label": "x"}, {"text": "c", "label": "y"}])
    assert table.digest() == stored.digest()


def test_a_column_takes_the_recipes_spelling_unless_that_is_unclear(read):
    assert list(read("a.jsonl", '{"Gold answer": 1, "Other": 2}', "data.prompt={gold_answer}")) == [
        {"gold_answer": 1, "Other": 2}
    ]
    assert list(read("a.csv", "Text,text\na,b\n")) == [{"Text": "a", "text": "b"}]
    assert list(read("a.csv", "Label\na\n", "data.prompt={Label}")) == [{"Label": "a", "label": "a"}]
    with pytest.raises(InputError, match="no column 'text'"):
        read("a.csv", "Text,TEXT\na,b\n").require("text", "the test")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", SEMICOLONS), ("a.jsonl", FRAME.to_json(orient="records", lines=True, force_ascii=False))],
)
def test_another_encoding_is_read_when_named_and_never_guessed(read, name, content, encoding):
    with pytest.raises(InputError, match=r"not UTF-8 text.*data\.encoding"):
        list(read(name, content.encode(encoding)))
    assert list(read(name, None, f"data.encoding={encoding}")) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        *(FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "records")),
        FRAME.to_json(indent=2),
        FRAME.to_json(orient="table", index=False),
        FRAME.set_axis(["first", "second"]).to_json(),
        FRAME.set_axis(["first", "second"]).to_json(orient="index"),
        json.dumps(FRAME.to_dict("list")),
        json.dumps({"version": 1, "sources": [{"url": "none"}], "data": ROWS}),
        json.dumps({"test": ROWS[:1], "train": ROWS}),
        json.dumps({"test": FRAME[:1].to_dict("list"), "train": FRAME.to_dict("list")}),
        json.dumps({"Train": FRAME.to_dict(), "test": ROWS[:1]}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_each_layout_of_json_gives_its_rows(read, name, content):
    assert list(read(name, content)) == ROWS


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        {"conversations": [{"from": "human", "value": "Q"}]},
        {"input_ids": [1, 2], "labels": [-100, 2]},
        {"text": "a", "objects": [{"bbox": [1, 2, 3, 4]}]},
    ],
)
def test_a_file_of_one_row_stays_one_row(read, row):
    assert list(read("a.json", json.dumps(row))) == list(read("a.json", json.dumps(row, indent=1))) == [row]


def test_a_workbook_gives_the_sheet_with_the_columns_or_the_one_that_is_named(read, tmp_path):
    grid = [["My data"], [], [None, "Text", "label"], [None, "Well, café", "NA", "a remark"], [None, "so, so", "007"]]
    save_workbook(tmp_path / "a.xlsx", Notes=[["About"], ["us"]], Data=grid)
    assert list(read("a.xlsx")) == ROWS
    assert read("a.xlsx").place(1).endswith("a.xlsx, sheet 'Data', row 5")
    save_workbook(tmp_path / "a.xlsx", May=grid[:-1], June=grid)
    with pytest.raises(InputError, match=r"\['May', 'June'\] in data.train_split"):
        read("a.xlsx")
    assert list(read("a.xlsx", None, "data.train_split=June")) == ROWS


def test_a_sheets_cells_are_the_text_that_was_typed(read, tmp_path):
    cells = [
        (3.0, "General", "3"),
        (0.1 + 0.2, "0.0", "0.3"),
        (1e-5, "General", "0.00001"),
        (7, "000", "007"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (datetime(2024, 5, 1), "d/m/yy", "2024-05-01"),
        (None, "General", ""),
    ]
    book = save_workbook(tmp_path / "a.xlsx", Data=[["text", "label"], *(["a", value] for value, _, _ in cells)])
    for number, (_, number_format, _) in enumerate(cells, 2):
        book["Data"].cell(number, 2).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert [row["label"] for row in read("a.xlsx")] == [text for _, _, text in cells]


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("a,x,1\nb,y,5\nTOTAL,all,6\n", "line 4 is a row of totals"),
        ("a,x,1\nb,y,5\nTotal,,6\n", "line 4 is a row of totals"),
        ("a,x,1\nSubtotal,,1\nb,y,5\nMay total,,5\nGrand Total:,-,6\n", "line 3 is a row of totals"),
        ('a,x,"$1,200.50"\nb,y,$5\nSumme,,"$1,205.50"\nAverage,,602.8\nCount,,2\n', "line 4 is a row of totals"),
        ("(free text),(class),kg\na,x,1\nb,y,5\n", "line 2 is a row of units"),
        ("---,---,---\na,x,\nb,y,\n", "line 2 is a row of units"),
    ],
)
def test_units_and_totals_are_left_out_with_a_notice(read, caplog, rows, line):
    assert [row["text"] for row in read("a.csv", f"text,label,n\n{rows}")] == ["a", "b"]
    assert f"a.csv, {line}, and is left out" in caplog.text
    assert len(read("a.csv", None, "data.keep_summary_rows=true")) == rows.count("\n")


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("a,x,1\nSubtotal,,2\nb,y,5\n", "line 3 looks like a row of totals"),
        ("a,x,1\nb,y,5\nTotal,,7\n", "line 4 looks like a row of totals"),
        ("a,x,1\nb,y,5\nc,x,2.5\nYhteensä,kaikki,8.5\n", "line 5 looks like a row of totals"),
        ("a,x,1\nb,y,6\nAverage,,3.5\n", "line 4 looks like a row of totals"),
        ("m,h,s\nmetre,hour,second\n", "line 2 looks like a row of units"),
        ("words,name,kg\na,x,1\nb,y,5\n", "line 2 looks like a row of units"),
    ],
)
def test_a_row_that_may_or_may_not_be_data_is_refused_with_its_line(read, rows, line):
    with pytest.raises(InputError, match=f"a.csv, {line}.*data.keep_summary_rows"):
        read("a.csv", f"text,label,n\n{rows}")


@pytest.mark.parametrize(
    "rows",
    [
        "good,1\nmean,1\naverage,0\ncount,2\nbad,-1\n",
        "1 + 1?,2\n1 + 2?,3\n2 + 3?,5\n5 + 5?,10\n",
        "a,1\nb,1\nc,1\nd,3\n",
        "half of x,x/2\n1 + 2,3\n2 + 2,4\n",
        "[a],[b]\n[c],[d]\n",
        "joy,2\nTotal joy,1\n",
        "Alien,1\nTotal Recall,1\nUp,0\n",
        "awful,0\nbad,0\nTotal junk,0\n",
        "nice,1\nbad,0\nTotal fun,1\n",
        "good,2\nbad,0\nmean,1\nfine,2\n",
        "hello,-\nhi,1\nyo,2\n",
    ],
)
def test_rows_that_only_resemble_totals_or_units_are_data(read, rows):
    assert len(read("a.csv", f"text,label\n{rows}")) == rows.count("\n")


@pytest.mark.parametrize("labels", ["xyxy", "0101"])
def test_ids_that_happen_to_add_up_do_not_make_a_total(read, labels):
    rows = map("{},{},{}\n".format, range(1, 5), ["Up", "Alien", "Total Recall", "Heat"], labels)
    assert len(read("a.csv", "id,text,label\n" + "".join(rows))) == 4


def test_a_row_with_a_spreadsheets_error_is_left_out_and_counted(project, caplog):
    project.with_name("a.csv").write_text("text,label,note\na,x,#REF!\n#NAME?,y,\nb,#N/A,\n")
    table = load_tables(load_recipe(project, ["data.train=a.csv"]).data_request, True, {})["data.train"]
    assert [row["text"] for row in table] == ["a"]
    assert (
        "a.csv, line 3: 'text' holds a spreadsheet's error in place of a value. Rows like this: 1 of 3" in caplog.text
    )


def test_an_empty_field_of_the_template_is_warned_of(warnings_for):
    warnings = warnings_for("a.csv", "text,label\na,x\n ,y\n,x\n")
    assert "a.csv, line 3: 'text' is empty, which leaves a gap in the template. Rows like this: 2 of 3" in warnings


def test_ordinary_rows_give_no_warning(warnings_for):
    assert not warnings_for("a.csv", "id,text,label\n0,a,x\n1,Total joy,y\n2,7,average\n3,d,x\n")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("Use \\frac", "holds a backspace or a form feed"),
        ("café", "looks like UTF-8 that was read as cp1252"),
    ],
)
def test_text_that_was_garbled_on_its_way_in_is_refused(warnings_for, text, fault):
    content = f'{{"text": "page\\fnext", "label": "x"}}\n{{"text": "{text}", "label": "y"}}'
    with pytest.raises(InputError, match=f"line 2: 'text' {fault}"):
        warnings_for("a.jsonl", content, "data.encoding=cp1252")
    assert fault in warnings_for("a.jsonl", content, "data.encoding=cp1252", "data.layout=literal")


@pytest.mark.parametrize("name", ["rows.xlsx", "rows.XLS", "data/rows.jsonl.gz", "rows.arrow"])
def test_a_missing_file_is_not_looked_up_on_the_hub(read, name):
    with pytest.raises(InputError, match=f"{name}: No such file"):
        read(name)


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{{}}",
        r"\frac",
        r"2 \times 3",
        r"a \neq b",
        r"\right)",
        r"\sqrt",
        r"C:\Users",
        r"\to\infty",
        r"\ne0",
        r"\not",
        r"\tag{{1}}",
        r"\textcolor{{r}}",
        r"$\nu = 2",
    ],
)
def test_a_backslash_that_double_quotes_would_swallow_is_refused(project, text):
    recipe = project.read_text()
    for quote in ('"', '"""'):
        project.write_text(recipe.replace('"Name it: {text}"', quote + text + quote))
        with pytest.raises(InputError, match="single quotes"):
            load_recipe(project)
    for written in (f"'{text}'", json.dumps(text), f"'''{text}''' # \"{text}\""):
        project.write_text(recipe.replace('"Name it: {text}"', written))
        assert load_recipe(project).data.prompt == text


def test_escapes_are_checked_in_overrides_paths_and_python_and_kept_where_meant(project):
    for override in (r'data.prompt="\theta"', r'sampling.stop=["\boxed"]', r'data.train="data\train.csv"'):
        with pytest.raises(InputError, match="single quotes"):
            load_recipe(project, [override])
    with pytest.raises(InputError, match=r'r"\.\.\." in Python'):
        load_recipe({"output_dir": "o", "model": {"name": "m"}, "data": {"train": [], "prompt": "\boxed"}})
    assert load_recipe(project, [r'data.prompt="one\ne = 2"']).data.prompt == "one\ne = 2"
    meant = r'data.prompt="a\tb\r\nnext\ne.g.\n\nuse\u0009imes"'
    assert load_recipe(project, [meant]).data.prompt == "a\tb\r\nnext\ne.g.\n\nuse\times"


def test_an_unknown_encoding_and_pasted_quotes_are_named(project):
    with pytest.raises(InputError, match=r"data\.encoding: 'excel' is not an encoding"):
        load_recipe(project, ["data.encoding=excel"])
    project.write_text("method = \u201csft\u201d", encoding="utf-8")
    with pytest.raises(InputError, match="left double quotation mark"):
        load_recipe(project)


@pytest.mark.parametrize(
    ("document", "split"),
    [
        ({"train": ROWS}, "validation"),
        ({"train": ROWS}, "test"),
        ({"data": ROWS}, "validation"),
        ({"train": FRAME.to_dict("list")}, "test"),
        ({"test": ROWS, "validation": [{"other": 1}]}, "train"),
    ],
)
def test_one_split_of_a_json_file_does_not_stand_in_for_another(tmp_path, document, split):
    (path := tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"no split '{split}'"):
        load_table(str(path), split)


def test_one_sheet_does_not_stand_in_for_another_unless_it_is_alone(tmp_path):
    path, grid = tmp_path / "a.xlsx", [["text", "label"], *(list(row.values()) for row in ROWS)]
    save_workbook(path, train=grid, notes=[["About"]])
    with pytest.raises(InputError, match="no sheet 'test'"):
        load_table(str(path), "test")
    save_workbook(path, train=grid)
    assert list(load_table(str(path), "test")) == ROWS
    with pytest.raises(InputError, match="no sheet 'validation'"):
        load_table(str(path), "validation")


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("id,body,kind\n1,hi,text\n\n2,yo,text\n3,ab,image\n", ["id", "body", "kind"]),
        ("body,kind\nhi,image\n\nyo,text\nab,image\n", ["body", "kind"]),
        ("kind\ntext\nimage\ntext\n", ["kind"]),
        ("Emotions, 2024\ntext,label\na,x\n", ["text", "label"]),
        ("Emotions, 2024\nid,text\n1,a\n", ["id", "text"]),
        ("Title\ntext\na\nb\n", ["text"]),
    ],
)
def test_a_lone_wanted_name_is_a_header_only_below_a_title(tmp_path, content, columns):
    (path := tmp_path / "a.csv").write_text(content)
    assert load_table(str(path), wanted=["text"]).columns == columns


def test_a_header_in_a_new_order_is_followed_with_a_warning(read, caplog):
    assert list(read("a.csv", CSV.replace('"so, so",007', 'label,text\n007,"so, so"'))) == ROWS
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "line 3 is taken for a header" in warning
    assert "['label', 'text']" in warning


def test_a_lone_columns_value_is_kept_unless_it_is_exactly_the_header(read):
    assert [row["text"] for row in read("a.csv", "text\na\nText\ntext\nb\n")] == ["a", "Text", "b"]


def test_the_digest_has_the_files_own_column_names(read):
    assert read("a.csv", "Text,label\na,b\n").digest() == load_table([{"Text": "a", "label": "b"}]).digest()


@pytest.mark.parametrize(
    ("header", "columns"),
    [("text,Completion", ["text", "Completion"]), ("Prompt,Completion", ["prompt", "completion"])],
)
def test_no_column_is_renamed_to_replace_an_exact_text_column(tmp_path, header, columns):
    (path := tmp_path / "a.csv").write_text(f"{header}\na,b\n")
    recipe = load_recipe({"method": "sft", "output_dir": "o", "model": {"name": "m"}, "data": {"train": str(path)}})
    assert load_source(recipe.data_request, "train").columns == columns


@pytest.mark.parametrize("row", [{"numbers": [1, 2, 3]}, {"numbers": [1, 2, 3], "signs": ["+", "-"]}])
def test_the_one_line_of_a_jsonl_file_is_one_row(read, row):
    assert list(read("a.jsonl", json.dumps(row) + "\n")) == [row]
