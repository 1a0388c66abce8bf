"""Input past a limit, code that comes with a model, and secrets."""

import json
import time
from pathlib import Path

import PIL.Image
import pytest
import tiny
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.core.redaction import redacted

LONG = "a" * 17_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("long.jsonl", json.dumps({"text": LONG, "label": "x"}), "line 1.*16,000,000"),
        ("long.csv", f"text,label\n{LONG},x\n", "line 2.*16,000,000"),
        ("deep.jsonl", '{"label": "x", "text": ' + "[" * 70 + "]" * 70 + "}", "line 1.*64"),
        ("deeper.jsonl", '{"label": "x", "text": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 1.*64"),
        ("deeper.json", "[" * 10**5 + "]" * 10**5, "64"),
        ("prompt.jsonl", json.dumps({"text": "word " * 20_000, "label": "x"}), "line 1.*tokens"),
    ],
    ids=lambda value: value[:12],
)
def test_rows_past_a_limit_are_refused_quickly(project, name, content, message):
    project.with_name(name).write_text(content)
    start = time.process_time()
    with pytest.raises(grouptune.InputError, match=message):
        grouptune.train(project, f"data.train={name}")
    assert time.process_time() - start < 10
    assert not project.with_name("run").exists()


def test_an_image_past_the_limit_is_refused_with_its_row(photo_project):
    PIL.Image.new("1", (14_000, 14_000)).save(photo_project.parent / "photos" / "1.png")
    with pytest.raises(grouptune.InputError, match=r"line 2.*pixels"):
        grouptune.train(photo_project)


@pytest.mark.parametrize("text", ["a = " + "[" * 10**5 + "]" * 10**5, "# " + LONG], ids=["deep", "long"])
def test_a_recipe_past_a_limit_is_refused(project, text):
    project.write_text(text)
    with pytest.raises(grouptune.InputError, match=r"deep|MB"):
        grouptune.train(project)


def test_a_models_own_code_runs_only_when_asked(project, tmp_path):
    folder, mark = Path(tiny.save_model(tmp_path / "custom")), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(grouptune.InputError, match=r"model\.trust_remote_code = true"):
        grouptune.train(project, "model.name=custom")
    assert not mark.exists()
    for steps in (1, 2):
        final = grouptune.train(project, "model.name=custom", "model.trust_remote_code=true", f"run.steps={steps}")
    with pytest.raises(grouptune.InputError, match="--trust-remote-code"):
        grouptune.export(final.model_dir, tmp_path / "plain")
    grouptune.export(final.model_dir, tmp_path / "plain", trust_remote_code=True)
    assert mark.exists()
    assert (tmp_path / "plain" / "own.py").exists()


def test_a_key_that_a_reward_quotes_reaches_no_log_or_file(project, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := "only-made-up-for-this-test")
    project.with_name("judge.py").write_text(
        "import os\ndef judge(completion_ids, **_):\n"
        "    if any(ids[0] % 3 == 0 for ids in completion_ids):\n"
        "        raise OSError('refused: ' + os.environ['JUDGE_API_KEY'])\n"
        "    return [1.0] * len(completion_ids)\n"
    )
    settings = ["rewards.0.use=judge.py:judge", f"rewards.0.options.client={secret}"]
    for steps in (1, 2):
        result = CliRunner().invoke(app, ["train", str(project), *settings, f"run.steps={steps}"])
        assert (result.exit_code, "refused: ***" in result.output, secret in result.output) == (0, True, False)
    assert [file for file in project.parent.glob("run/**/*.*") if secret.encode() in file.read_bytes()] == []


def test_addresses_lose_their_credentials():
    address = "wss://me:word@example.org/ws?api_key=abc&page=2"
    assert redacted({"use": [address]}) == {"use": ["wss://***@example.org/ws?api_key=***&page=2"]}
