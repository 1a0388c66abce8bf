"""An export's dtype, its model card, and the config files that transformers 4.57 also reads."""

import json
import re
import shutil
import tomllib

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import grouptune
from grouptune import InputError
from grouptune.commands import app

SECRET = "opensesame"


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_the_weights_are_rounded_once_after_the_adapter_is_merged(project, dtype):
    run = grouptune.train(project.with_stem("sft"), "adapter.rank=2").model_dir.parent
    grouptune.export(run, whole := project.with_name("whole"))
    result = CliRunner().invoke(app, ["export", str(run), str(half := project.with_name("half")), "--dtype", dtype])
    assert result.exit_code == 0, result.output
    expected = {
        name: values.to(getattr(torch, dtype)) for name, values in load_file(whole / "model.safetensors").items()
    }
    assert_close(load_file(half / "model.safetensors"), expected, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(half).dtype == getattr(torch, dtype)


def test_what_cannot_be_exported_is_refused_and_leaves_nothing(project):
    model = tiny.make_model()
    model.lm_head.weight.data[0, 0] = 1e5
    model.save_pretrained(large := tiny.save_model(project.with_name("large")))
    (untrained := project.with_name("untrained")).mkdir()
    (untrained / "recipe.json").write_text("{}")
    before = set(project.parent.iterdir())
    for source, options, cause in [
        (large, {"dtype": "float16"}, r"lm_head\.weight has values that are too large for float16"),
        (large, {"dtype": "int4"}, "float32, bfloat16, float16, not 'int4'"),
        (large, {"public": True}, "--public needs --push-to-hub"),
        (untrained, {}, "no whole checkpoint or final model"),
        ("x" * 300, {}, "File name too long"),
        (project.with_name("absent"), {}, "no such folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            grouptune.export(source, project.with_name("plain"), **options)
    assert set(project.parent.iterdir()) == before


def test_the_card_has_the_prompt_the_recipes_and_the_results_of_the_kept_step(project):
    prompt = '/no_think Say ``` and "<b>" of\n{text}'
    grouptune.train(project.with_stem("sft"))
    overrides = ["model.name=sft", f"data.prompt={json.dumps(prompt)}", "run.keep_best=eval_reward", "run.eval_every=1"]
    result = grouptune.train(project, *overrides, "data.chat_template_kwargs.enable_thinking=true")
    grouptune.export(result.model_dir.parent, folder := project.with_name("plain"))
    card = ModelCard.load(folder / "README.md")
    assert (card.data.tags, card.data.base_model) == (["grouptune", "sft", "grpo"], None)
    assert f"\n````text\n{prompt}\n````\n" in card.text
    assert '`{"enable_thinking": true}`' in card.text
    first, second = (tomllib.loads(text) for _, text in re.findall(r"(`{3,})toml\n(.*?)\n\1\n", card.text, re.DOTALL))
    assert (first["method"], first["data"]["train"], first["run"]["steps"]) == ("sft", "train.jsonl", 2)
    assert second["rewards"] == [{"use": "my_rewards.py:letters"}, {"use": "label", "weight": 0.5}]
    assert (second["data"]["prompt"], second["model"]["name"]) == (prompt, "sft")
    scores = {row["step"]: row["eval_reward"] for row in result.log_history if "eval_reward" in row}
    best = max(scores, key=scores.get)
    assert f"the weights of step {best}," in card.text
    assert re.search(rf"^\| `reward` \|.* {scores[best]:.4g} \|$", card.text, re.MULTILINE)


def test_the_card_has_the_tools_that_the_model_was_shown_without_running_their_file(project):
    tiny.save_model(project.with_name("start"), max_position_embeddings=2048)
    (file := project.with_name("tools.py")).write_text(
        'def now() -> str:\n    """Tells the time."""\n    return "noon"\n'
    )
    overrides = "model.name=start", "model.chat_template=with-tools", 'environment.tools=["tools.py:now"]'
    run = grouptune.train(project, *overrides, "run.steps=1").model_dir.parent
    file.unlink()
    grouptune.export(run, folder := project.with_name("plain"))
    [tool] = json.loads(re.search(r"```json\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1])
    assert (tool["function"]["name"], tool["function"]["description"]) == ("now", "Tells the time.")
    assert "tool_calls" in AutoTokenizer.from_pretrained(folder).response_template["fields"]


def test_the_card_has_the_tools_that_the_rows_of_an_sft_run_share(tmp_path):
    def tool(name):
        return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}

    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = [{"messages": chat, "tools": [tool("now"), tool(f"only_in_{number}")]} for number in range(2)]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = {"name": tiny.save_model(tmp_path / "start", max_position_embeddings=2048), "chat_template": "with-tools"}
    grouptune.train({"method": "sft", "output_dir": tmp_path / "run", "model": model, "data": {"train": str(file)}})
    file.unlink()
    grouptune.export(tmp_path / "run", tmp_path / "plain")
    card = (tmp_path / "plain" / "README.md").read_text()
    assert json.loads(re.search(r"```json\n(.*?)```", card, re.DOTALL)[1]) == [tool("now")]


def test_no_file_of_an_export_has_a_secret_a_local_path_or_an_address(project, model_folder):
    run = grouptune.train(project, "adapter.rank=2", "run.steps=1").model_dir.parent
    saved = json.loads((run / "recipe.json").read_text())
    options = {"api_key": SECRET, "headers": {"X-Team": SECRET}, "run": f"python {project.parent}/a.py --fast"}
    options |= {"dsn": f"postgres://me:{SECRET}@db.internal/x", "files": [r"C:\Users\me\b.txt", "~/me/c.txt"]}
    saved["recipe"]["rewards"][0]["options"] = options
    (run / "recipe.json").write_text(json.dumps(saved))
    grouptune.export(run, folder := project.with_name("plain"))
    content = b"".join(file.read_bytes() for file in folder.iterdir())
    for private in (SECRET, str(project.parent), model_folder, "db.internal", "Users", "~/me/"):
        assert private.encode() not in content
    assert b'"python a.py --fast"' in content


@pytest.mark.parametrize(
    ("family", "rope", "older"),
    [
        ("qwen3", {"rope_type": "default", "rope_theta": 1e6}, {"rope_theta": 1e6, "rope_scaling": None}),
        (
            "llama",
            {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5},
            {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        ),
        (
            "gemma3_text",
            {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
            },
            {"rope_theta": 2e6, "rope_local_base_freq": 2e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_the_config_also_has_the_older_keys_and_means_the_same(tmp_path, family, rope, older):
    tokenizer = tiny.make_tokenizer(tiny.CHAT_TEMPLATE + "{% if tools %}<tool>{% endif %}")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    layers = {"layer_types": list(rope)} if family == "gemma3_text" else {}
    start = tiny.save_model(tmp_path / "start", family, tokenizer, rope_parameters=rope, **layers)
    grouptune.export(start, folder := tmp_path / "plain")
    config, words = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert {key: config.get(key) for key in older} == older
    assert (words["tokenizer_class"], words["additional_special_tokens"]) == ("PreTrainedTokenizerFast", ["<tool>"])
    assert AutoConfig.from_pretrained(folder).rope_parameters == rope
    assert AutoTokenizer.from_pretrained(folder).all_special_tokens == tokenizer.all_special_tokens


@pytest.mark.slow
def test_a_moved_projects_export_finds_its_earlier_stage(project):
    grouptune.train(project.with_stem("sft"), "run.steps=1")
    grouptune.train(project, "model.name=sft", "run.steps=1")
    moved = shutil.move(project.parent, project.parent.with_name(f"{project.parent.name}-moved"))
    grouptune.export(moved / "run", moved / "plain")
    assert "with SFT, then GRPO" in (moved / "plain" / "README.md").read_text()
