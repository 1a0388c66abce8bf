"""The commands of docs/guide/tutorial.md, as they stand there, with a tiny model in place of the real one."""

import csv
import glob
import re
import shlex
from pathlib import Path

import tiny
from command_line import log_of, run
from transformers import AutoModelForCausalLM

PAGE = (Path(__file__).parent.parent / "docs" / "guide/tutorial.md").read_text(encoding="utf-8")
SMALL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "./tiny",
    "steps = 30": "steps = 2",
    "max_tokens = 32": "max_tokens = 4",
}


def make_small():
    tiny.save_model("tiny", max_position_embeddings=512)
    for recipe in Path().glob("*.toml"):
        text = recipe.read_text(encoding="utf-8")
        recipe.write_text(re.sub("|".join(SMALL), lambda match: SMALL[match[0]], text), encoding="utf-8")


def rows_of(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_tutorial_goes_from_a_spreadsheet_to_an_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for line in "".join(re.findall("```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        _, command, *words = shlex.split(line)
        words = [path for word in words for path in (sorted(glob.glob(word)) if "*" in word else [word])]
        printed[command] = run(command, *words).stdout
        if command == "init":
            make_small()

    runs = list(Path("runs/tickets-sweep").iterdir())
    assert len(runs) == 3
    assert all("eval_rewards/json/mean" in log_of(folder)[0] for folder in (Path("runs/tickets-sft"), *runs))
    assert all("Ranked by held-out reward" in printed[command] for command in ("sweep", "doctor"))
    tickets, scored, answers = map(rows_of, ("tickets-test.csv", "scored.csv", "answers.csv"))
    assert [row["ticket"] for row in scored] == [row["ticket"] for row in tickets]
    assert [row["prediction"] for row in answers] == [row["prediction"] for row in scored]
    assert all(row["order"] in row["gold"] and float(row["reward"]) == 0 for row in scored)
    assert str(AutoModelForCausalLM.from_pretrained("ticket-reader").dtype) == "torch.bfloat16"
    assert "{ticket}" in Path("ticket-reader/README.md").read_text(encoding="utf-8")
    assert not list(Path().rglob("*.py"))
