"""`grouptune check --answers` treats gold values as training does."""

import json

import pytest

from grouptune.core.errors import InputError
from grouptune.recipe.loading import load_recipe
from grouptune.training.checking.written_answers import score_answers

ROWS = [{"prompt": "Peru?", "answer": "Lima"}, {"prompt": "Chad?", "answer": "N'Djamena"}]


def totals(folder, model, written, **reward):
    (file := folder / "mine.jsonl").write_text("\n".join(map(json.dumps, written)))
    source = {"output_dir": folder, "model": {"name": model}, "data": {"train": ROWS}, "rewards": [reward]}
    return [answer.reward for answer in score_answers(load_recipe(source), file).values()]


@pytest.mark.parametrize("reward", [{"use": "math"}, {"use": "label", "column": "answer"}], ids=["math", "label"])
@pytest.mark.parametrize(
    ("gold", "message"),
    [(["4"], "a single value"), ("", "empty 'answer'"), ("\frac{1}{2}", "form feed")],
)
def test_a_gold_value_that_training_refuses_is_refused(tmp_path, model_folder, reward, gold, message):
    with pytest.raises(InputError, match=f"mine.jsonl.*{message}"):
        totals(tmp_path, model_folder, [{"completion": "4", "answer": gold}], **reward)


def test_a_missing_gold_value_comes_from_the_row_that_was_answered(tmp_path, model_folder):
    written = [{"prompt": "Chad?", "completion": "N'Djamena"}, {"prompt": "Chad?", "completion": "Lima"}]
    assert totals(tmp_path, model_folder, written, use="match") == [1, 0]
    with pytest.raises(InputError, match="line 1: no training row has this prompt"):
        totals(tmp_path, model_folder, [{"prompt": "Mali?", "completion": "Lima"}], use="match")


def test_gsm8ks_worked_solutions_serve_as_gold_values(tmp_path, model_folder, real_data):
    rows = list(map(json.loads, (real_data / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines()[:250]))
    written = [
        {"answer": row["answer"], "completion": f"It is {int(row['answer'].split()[-1].replace(',', '')) + error}."}
        for row in rows
        for error in (0, 1)
    ]
    assert totals(tmp_path, model_folder, written, use="math", timeout=30) == [1, 0] * 250
