"""`generate`, `chat`, and the predictions of `eval`. The oracle is transformers' own `generate` on the saved model."""

import csv
import json
import shutil

import pytest
import tiny
import tiny_agents
import torch
from command_line import json_lines, log_of, refusal, run
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import grouptune
from grouptune.core.samples import SavedAnswer, SavedGroup
from grouptune.data.sources.table import Table
from grouptune.report.terminal import printable
from grouptune.training.inference.predictions import records, write_predictions

TEXTS = ["one", "two, or 2", 'the "third"']
SYSTEM = {"role": "system", "content": "Be brief."}
TOKENS = 6
AS_PROMPT = {"tokenize": False, "add_generation_prompt": True}


def stock_answer(folder, prompt):
    kind = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    tokenizer, model = tiny.make_tokenizer(), kind.from_pretrained(folder)
    text = prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, **AS_PROMPT)
    ids = torch.tensor([tokenizer.encode(text)])
    unused = list(range(len(tokenizer), tiny.VOCABULARY))
    written = model.generate(input_ids=ids, max_new_tokens=TOKENS, do_sample=False, suppress_tokens=unused)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


def asked(text):
    return [SYSTEM, {"role": "user", "content": f"Name it: {text}"}]


def recipe(folder, model, **changes):
    return {
        "output_dir": folder / "run",
        "model": {"name": model, "dtype": "float32"},
        "sampling": {"max_tokens": TOKENS},
        "optimizer": {"learning_rate": 3e-2},
        "run": {"steps": 2, "save_every": 1, "prompts_per_step": 3},
        **changes,
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """A GRPO run with a prompt template, and a reward of the user's."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": t, "label": t[0]}) + "\n" for t in TEXTS))
    (folder / "own.py").write_text(
        "def letters(completions, **_):\n    return [sum(map(str.islower, c[0]['content'])) for c in completions]\n"
    )
    data = {"train": folder / "rows.jsonl", "eval": folder / "rows.jsonl", "prompt": asked("{text}")}
    data["eval_trained_rows"] = True
    rewards = [{"use": f"{folder}/own.py:letters", "weight": 2.0}, {"use": "label"}]
    return grouptune.train(recipe(folder, model_folder, data=data, rewards=rewards)).model_dir.parent


@pytest.fixture(scope="module")
def answers(trained, model_folder):
    expected = [stock_answer(trained / "final", asked(text)) for text in TEXTS]
    assert expected != [stock_answer(trained / model_folder, asked(text)) for text in TEXTS]
    return expected


def test_generate_needs_neither_the_runs_rows_nor_its_rewards(trained, answers, tmp_path):
    alone = shutil.copytree(trained, tmp_path / "run")
    stored = (alone / "recipe.json").read_text()
    (alone / "recipe.json").write_text(stored.replace("rows.jsonl", "gone.jsonl").replace("own.py", "gone.py"))
    (rows := tmp_path / "new.csv").write_text('Id;Text\n007;one\n8;two, or 2\n9;"the ""third"""\n')
    found = json_lines(run("generate", alone, rows).stdout)
    assert [row["prediction"] for row in found] == answers
    assert (found[0]["Id"], found[0]["prompt"], found[0]["source"]) == ("007", asked("one"), "new.csv, line 2")


def test_generate_returns_the_answers_to_a_list_of_rows_or_texts(trained, answers):
    found = grouptune.generate(trained, [{"text": TEXTS[0], "id": 7}, *TEXTS[1:]])
    assert [(row["text"], row["prediction"]) for row in found] == list(zip(TEXTS, answers, strict=True))
    assert [row["id"] for row in found] == [7, None, None]
    for rows, message in (([], "there are no rows"), ([{"body": "a"}], "no column 'text'")):
        with pytest.raises(grouptune.InputError, match=message):
            grouptune.generate(trained, rows)
    with pytest.raises(grouptune.InputError, match="not of the form key=value"):
        grouptune.generate(trained, TEXTS, "sampling.temperature")


def test_generate_reads_lines_with_a_checkpoint_and_writes_a_file(trained, tmp_path):
    (rows := tmp_path / "new.txt").write_text("\n".join(TEXTS))
    assert not run("generate", trained / "checkpoint-1", rows, "-o", tmp_path / "out.jsonl").stdout
    found = [row["prediction"] for row in json_lines((tmp_path / "out.jsonl").read_text(encoding="utf-8"))]
    assert found == [stock_answer(trained / "checkpoint-1", asked(text)) for text in TEXTS]


@pytest.mark.slow
def test_generate_samples_when_asked_and_the_batch_size_changes_nothing(trained):
    arguments = trained, trained.with_name("rows.jsonl"), "sampling.temperature=2", "sampling.group_size=9"
    found = json_lines(run("generate", *arguments).stdout)
    assert [row["text"] for row in found] == [text for text in TEXTS for _ in range(9)]
    assert len({row["prediction"] for row in found}) > 9
    assert json_lines(run("generate", *arguments, "sampling.batch_size=1").stdout) == found


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a run, and then one file of rows"),
        (["none.csv"], "none.csv: No such file"),
        (["other.csv"], "no column 'text', which data.prompt needs"),
        (["rows.csv", "-o", "rows.csv"], "holds the rows that are being read"),
        (["rows.csv", "-o", "other.csv"], "is not a file of predictions"),
        (["rows.csv", "-o", "out.toml"], "saved as .jsonl or .csv"),
        (["rows.csv", "-o", "none/out.csv"], "no such folder"),
        (["rows.csv", "-o", "x" * 300 + ".csv"], "too long"),
        (["rows.csv", "-o", "x" * 250 + ".csv"], "too long"),
    ],
)
def test_generate_refuses_bad_input_and_changes_no_file(trained, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    files = {"rows.csv": "text,id\na,1\n", "other.csv": "body,id\na,1\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert message in refusal("generate", trained, *arguments)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_chat_puts_each_line_through_the_template(trained, answers):
    shown = run("chat", trained, input="one\n\ntwo, or 2\n/quit\nnever read\n").stdout
    assert shown == "".join(printable(answer) + "\n" for answer in answers[:2])


@pytest.mark.slow
def test_chat_goes_on_after_a_message_that_is_too_long(trained):
    result = run("chat", trained, input="x" * 3000 + "\none\n", status=2)
    assert "the model's context" in result.stderr
    assert result.stdout


@pytest.mark.slow
def test_a_run_on_chats_remembers_until_it_is_cleared(tmp_path, model_folder, monkeypatch):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ab"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))
    grouptune.train(recipe(tmp_path, model_folder, method="sft", data={"train": tmp_path / "rows.jsonl"}))
    [row] = json_lines(run("generate", tmp_path / "run", tmp_path / "rows.jsonl").stdout)
    assert row["prediction"] == stock_answer(tmp_path / "run" / "final", chat[:1])
    listed = grouptune.generate(tmp_path / "run", [chat[:1]]) + grouptune.generate(tmp_path / "run", ["hi"])
    assert [each["prediction"] for each in listed] == [row["prediction"]] * 2

    tiny_agents.script(monkeypatch, "first", "\x1b[2J", "third")  # by the number of earlier turns
    typed = "a\nb \\\nand more\nc\n/clear\nd\n"
    assert run("chat", tmp_path / "run", input=typed).stdout.split() == ["first", r"\x1b[2J", "third", "first"]
    assert run("chat", tmp_path / "run", "--no-history", input=typed).stdout.split() == ["first"] * 4


@pytest.mark.slow
def test_an_adapter_on_plain_text_gets_no_chat_template(tmp_path, model_folder):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "1 + 1 =", "completion": " 2"}')
    grouptune.train(recipe(tmp_path, model_folder, method="sft", data={"train": rows}, adapter={"rank": 2}))
    [row] = json_lines(run("generate", tmp_path / "run", rows.rename(tmp_path / "moved.jsonl")).stdout)
    assert row["prediction"] == stock_answer(tmp_path / "run" / "final", "1 + 1 =")
    assert "goes on with plain text" in refusal("chat", tmp_path / "run", "--history")


@pytest.mark.slow
def test_an_exported_model_answers_with_a_template_that_is_given(trained, answers, tmp_path):
    grouptune.export(trained, tmp_path / "plain")
    template = 'data.prompt=[{role="system", content="Be brief."}, {role="user", content="Name it: {text}"}]'
    arguments = tmp_path / "plain", trained.with_name("rows.jsonl"), f"sampling.max_tokens={TOKENS}"
    found = json_lines(run("generate", *arguments, template, "model.dtype=float32").stdout)
    assert [row["prediction"] for row in found] == answers


def test_eval_saves_every_prediction_with_its_gold_and_scores(trained, answers):
    metrics = json.loads(run("eval", trained, "--json").stdout)
    saved = json_lines((trained / "predictions" / "final-on-rows.jsonl").read_text(encoding="utf-8"))
    letters = [sum(map(str.islower, answer)) for answer in answers]
    assert [(row["text"], row["gold"]) for row in saved] == [(text, text[0]) for text in TEXTS]
    assert [(row["prediction"], row["rewards/letters"]) for row in saved] == list(zip(answers, letters, strict=True))
    assert all(row["reward"] == 2 * row["rewards/letters"] + row["rewards/label"] for row in saved)
    assert metrics["eval_reward"] == pytest.approx(sum(row["reward"] for row in saved) / 3)
    assert metrics["eval_entropy"] == pytest.approx(log_of(trained)[-2]["eval_entropy"])


@pytest.mark.slow
def test_eval_of_a_quantised_dpo_run_has_the_reference_that_training_had(tmp_path):
    model = tiny.save_model(tmp_path / "wide", hidden_size=64, intermediate_size=64, head_dim=64)
    pairs = [{"prompt": text, "chosen": " b", "rejected": " cd"} for text in TEXTS]
    source = recipe(tmp_path, model, method="dpo", data={"train": pairs, "hold_out": 1}, sampling={}, adapter={})
    source["model"]["quantization"] = "4bit"
    logged = grouptune.train(source).log_history[-2]["eval_rewards/chosen"]
    for overrides in ([], [f"model.name={tmp_path / 'run' / 'checkpoint-2'}"]):
        assert grouptune.evaluate(source, *overrides)["eval_rewards/chosen"] == pytest.approx(logged, abs=1e-5)


def test_eval_never_takes_the_starting_model_for_a_run(project):
    result = run("eval", project, "output_dir=typo")
    assert result.stdout.startswith("the starting model, not a run: reward")
    assert "typo does not exist, so these are NOT a run's scores" in result.stderr
    assert grouptune.evaluate(project)["is_starting_model"] == 1
    assert {"run", "typo"}.isdisjoint(path.name for path in project.parent.iterdir())
    assert "No such file" in refusal("eval", project.with_name("typo"))
    assert "holds no trained model" in refusal("chat", project)


def test_a_spreadsheet_of_predictions_holds_text_and_no_formula(tmp_path):
    texts = ["=1+1", "@a", "-2.5", 'a,\n"é"', "+x"]
    table = Table("rows", [{"prediction": "mine"}], kept=range(1))
    group = SavedGroup(0, "?", [SavedAnswer(text, 1, "length", float("nan"), {"a": 1.0}, {}) for text in texts])
    write_predictions(tmp_path / "out.csv", records(table, group, {"k": 1}))
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prediction_"] for row in rows] == ["'=1+1", "'@a", "-2.5", texts[3], "'+x"]
    assert {(row["prediction"], row["gold"], row["reward"]) for row in rows} == {("mine", '{"k": 1}', "")}


def test_an_interrupt_keeps_the_old_predictions_and_the_new_ones_so_far(tmp_path):
    def interrupted():
        yield {"prediction": "new"}
        raise KeyboardInterrupt

    (file := tmp_path / "out.jsonl").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_predictions(file, interrupted())
    assert (file.read_text(), (tmp_path / "out.jsonl.partial").read_text()) == ("old", '{"prediction": "new"}\n')


@pytest.mark.slow
def test_a_run_on_photographs_answers_rows_and_typed_paths(photo_project, monkeypatch):
    monkeypatch.chdir(photo_project.parent)
    run("train", photo_project, "data.eval=train.jsonl", "data.eval_trained_rows=true")
    samples = photo_project.parent / "run" / "samples" / "eval-000002.jsonl"
    logged = [group["answers"][0]["text"] for group in json_lines(samples.read_text())]
    assert [row["prediction"] for row in json_lines(run("generate", "run", "train.jsonl").stdout)] == logged
    assert run("chat", "run", input="photos/1.png\n").stdout == printable(logged[1]) + "\n"


@pytest.mark.slow
def test_a_run_in_an_environment_saves_its_transcripts(tmp_path, model_folder):
    source = tiny_agents.recipe(tmp_path, model_folder, {"use": "consulting", "eval_episodes": 2, "max_turns": 2})
    source["model"]["name"] = tiny.save_model(tmp_path / "long", max_position_embeddings=4096)
    grouptune.train(source)
    run("eval", tmp_path / "run", "--predictions", tmp_path / "out.jsonl")
    saved = json_lines((tmp_path / "out.jsonl").read_text(encoding="utf-8"))
    assert [row["transcript"][0]["role"] for row in saved] == ["assistant"] * 2
    assert run("chat", tmp_path / "run", input="hi\n").stdout


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_runs_on_preferences_answer_unless_they_made_a_reward_model(tmp_path, model_folder, method):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "chosen": " b", "rejected": " c"}')
    source = recipe(tmp_path, model_folder, method=method, data={"train": rows, "eval": rows}, sampling={})
    source["data"]["eval_trained_rows"] = True
    grouptune.train(source)
    assert "no predictions" in refusal("eval", tmp_path / "run", "--predictions", tmp_path / "out.csv")
    if method == "reward":
        assert "reward model" in refusal("generate", tmp_path / "run", rows)
    else:
        [row] = json_lines(run("generate", tmp_path / "run", rows, f"sampling.max_tokens={TOKENS}").stdout)
        assert row["prediction"] == stock_answer(tmp_path / "run" / "final", "a")
