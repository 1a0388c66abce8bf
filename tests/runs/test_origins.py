"""What a run was built on must not change unnoticed, and a later stage must not be scored on an earlier one's rows."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import tiny
import tiny_vision
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

import grouptune
from grouptune import InputError
from grouptune.core.fingerprints import Fingerprint
from grouptune.runs.lineage import keep_model
from grouptune.trl import SFTConfig, SFTTrainer

LORA = ("model.name=start", "adapter.rank=2")


@pytest.fixture
def sft(project, model_folder):
    """The SFT recipe, beside a model folder "start" that a test may change."""
    shutil.copytree(model_folder, project.with_name("start"))
    return project.with_stem("sft")


def nudge(folder):
    """Change one number of the weights."""
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][17, 5] += 0.01
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_changed_base_under_an_adapter_is_refused_wherever_the_adapter_is_used(sft, project):
    final = grouptune.train(sft, *LORA).model_dir
    copy, old = (shutil.copytree(folder, f"{folder}-copy") for folder in (final, sft.with_name("start")))
    nudge(sft.with_name("start"))
    for use in (
        lambda: grouptune.train(sft, *LORA),
        lambda: grouptune.train(sft, *LORA, "run.steps=3"),
        lambda: grouptune.evaluate(final.parent / "recipe.json"),
        lambda: grouptune.export(final.parent, sft.with_name("plain")),
        lambda: grouptune.export(copy, sft.with_name("plain")),
        lambda: grouptune.train(project, "model.name=sft"),
    ):
        with pytest.raises(InputError, match=r"start .*has changed since .*, in its weights\. .*[Rr]estore"):
            use()

    # Each remedy that the messages give works.
    (final.with_name("final-copy") / "base_fingerprint.json").unlink()
    grouptune.export(copy, sft.with_name("all the same"))
    edit(final / "adapter_config.json", base_model_name_or_path=old)
    grouptune.export(final.parent, sft.with_name("plain"))
    assert grouptune.train(sft, *LORA, f"model.name={old}", "run.steps=3").log_history[-1]["step"] == 3


@pytest.mark.slow
def test_a_scripts_adapter_is_not_resumed_or_exported_on_a_changed_base(sft):
    def trainer(steps):
        args = SFTConfig(str(sft.with_name("script")), use_cpu=True, bf16=False, max_steps=steps, save_steps=1)
        return SFTTrainer(str(sft.with_name("start")), args, None, [{"text": "Some"}], peft_config=LoraConfig(r=2))

    (first := trainer(1)).train()
    nudge(sft.with_name("start"))
    first.save_model()  # which must record the weights that were trained on, and not those that are there now
    with pytest.raises(InputError, match="has changed since the adapter was trained"):
        trainer(2).train(resume_from_checkpoint=True)
    with pytest.raises(InputError, match="has changed since the adapter was trained"):
        grouptune.export(sft.with_name("script"), sft.with_name("plain"))


def weights_of(folder):
    return {name: values.tolist() for name, values in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("start", ["sft", pytest.param("sft/checkpoint-2", marks=pytest.mark.slow)])
def test_extending_a_first_stage_leaves_the_second_its_base(sft, project, start):
    grouptune.train(sft)
    second = grouptune.train(project, f"model.name={start}", "adapter.rank=2").model_dir
    grouptune.export(second.parent, before := sft.with_name("before"))
    grouptune.train(sft, "run.steps=4", "run.keep_checkpoints=1")
    grouptune.export(second.parent, after := sft.with_name("after"))
    assert weights_of(after) == weights_of(before)
    by_peft = AutoPeftModelForCausalLM.from_pretrained(second).merge_and_unload().state_dict()
    for name, values in weights_of(before).items():
        torch.testing.assert_close(by_peft[name], torch.tensor(values))
    assert grouptune.train(second.parent, "run.steps=3").log_history[-1]["step"] == 3


def test_a_recipe_on_an_extended_first_stage_is_told_where_the_old_one_is(sft, project, caplog):
    grouptune.train(sft)
    grouptune.train(project, "model.name=sft")
    grouptune.train(sft, "run.steps=3")
    with pytest.raises(InputError, match=r"in its weights\. .*another output_dir.* model\.name to (\S+),") as refusal:
        grouptune.train(project, "model.name=sft")
    grouptune.export(project.with_name("run"), project.with_name("plain"))  # its weights are whole, so this may go on
    assert re.search(r"sft \(model\.name\) has changed .* come from the old one", caplog.text)
    old = re.search(r"model\.name to (\S+),", str(refusal.value))[1]
    assert grouptune.train(project, f"model.name={old}", "run.steps=3").log_history[-1]["step"] == 3


@pytest.mark.parametrize("has_links", [True, False])
def test_stages_that_start_at_once_keep_one_whole_copy(tmp_path, has_links, monkeypatch):
    run = shutil.copytree(Path(__file__).parents[1] / "format-1" / "run", tmp_path / "run")
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError))
    before, start = set(run.iterdir()), run / "checkpoint-3"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(keep_model, [str(start)] * 8, [Fingerprint({"weights": "abc"})] * 8))
    [kept] = start.parent.glob("kept-*")
    assert set(run.iterdir()) - before == {kept}
    assert set(os.listdir(start)) - set(os.listdir(kept)) == {"optimizer.safetensors", "progress.json"}
    assert weights_of(kept) == weights_of(start)
    assert (kept / "model.safetensors").samefile(start / "model.safetensors") == has_links


def test_an_adapter_that_no_recipe_made_keeps_its_base_too(sft):
    first = grouptune.train(sft).model_dir
    args = SFTConfig(str(script := sft.with_name("script")), use_cpu=True, bf16=False, max_steps=1)
    SFTTrainer(str(first), args, None, [{"text": "Some"}], peft_config=LoraConfig(r=2)).train()
    grouptune.export(script, before := sft.with_name("before"))
    grouptune.train(sft, "run.steps=3")
    grouptune.export(script, after := sft.with_name("after"))
    assert weights_of(after) == weights_of(before)


@pytest.mark.parametrize("base", ["", "checkpoint-1"])
def test_a_script_that_runs_again_in_its_folder_leaves_an_adapter_its_base(sft, base):
    def script(model, folder, rate, **more):
        args = SFTConfig(str(sft.with_name(folder)), use_cpu=True, bf16=False, max_steps=1, learning_rate=rate)
        trainer = SFTTrainer(str(model), args, train_dataset=[{"text": "some text"}], **more)
        trainer.train()
        trainer.save_model()
        trainer.save_model()

    script(sft.with_name("start"), "full", 1e-2)
    assert not list(sft.with_name("full").glob("kept-*"))
    script(sft.with_name("full") / base, "lora", 1e-2, peft_config=LoraConfig(r=2, target_modules=["q_proj"]))
    grouptune.export(sft.with_name("lora"), before := sft.with_name("before"))
    old = weights_of(sft.with_name("full"))
    script(sft.with_name("start"), "full", 3e-2)
    assert weights_of(sft.with_name("full")) != old
    grouptune.export(sft.with_name("lora"), after := sft.with_name("after"))
    assert weights_of(after) == weights_of(before)


CHANGES = {
    "config": lambda folder: edit(folder / "config.json", rms_norm_eps=0.1),
    "chat template": lambda folder: (folder / "chat_template.jinja").write_text(f"Hi {tiny.CHAT_TEMPLATE}"),
    "stop tokens": lambda folder: edit(folder / "generation_config.json", eos_token_id=[0, 2]),
    "tokenizer": lambda folder: edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
}


@pytest.mark.slow
def test_each_part_of_a_model_is_named_and_a_mere_rewrite_is_no_change(sft, model_folder):
    grouptune.train(sft, "model.name=start")
    for part, change in CHANGES.items():
        change(sft.with_name("start"))
        with pytest.raises(InputError, match=rf"in its {part}\."):
            grouptune.train(sft, "model.name=start", "run.steps=3")
        shutil.copytree(model_folder, sft.with_name("start"), dirs_exist_ok=True)
    sft.with_name("start").joinpath("model.safetensors").unlink()
    tiny.make_model().save_pretrained(sft.with_name("start"), max_shard_size="40KB")
    edit(sft.with_name("start") / "config.json", transformers_version="9.0")
    grouptune.train(sft, "model.name=start")


@pytest.mark.parametrize("role", ["reference", "teacher", "reward model"])
@pytest.mark.slow
def test_a_changed_second_model_is_refused_on_resume_and_named_in_an_evaluation(sft, model_folder, role, caplog):
    other = sft.with_name("start")
    rows = [{"prompt": prompt, "chosen": "x", "rejected": "y"} for prompt in "abc"]
    settings = {
        "reference": {"method": "dpo", "preference": {"reference": other}},
        "teacher": {"method": "distill", "distillation": {"teacher": other}, "sampling": {"max_tokens": 2}},
        "reward model": {"rewards": [{"use": "model", "model": str(other)}], "sampling": {"max_tokens": 2}},
    }[role]
    if role == "reward model":
        config = tiny.make_model(num_labels=1).config
        AutoModelForSequenceClassification.from_config(config).save_pretrained(other)
    recipe = {"output_dir": sft.with_name("run"), "model": {"name": model_folder, "dtype": "float32"}, **settings}
    recipe["data"] = {"train": rows[:2], "eval": rows[2:]}
    grouptune.train(recipe)
    nudge(other)
    with pytest.raises(InputError, match=rf"the {role} \S+start \(\S+\) has changed"):
        grouptune.train(recipe, "run.steps=2")
    grouptune.evaluate(recipe)
    assert f"the {role} {other}" in caplog.text


@pytest.mark.slow
def test_a_changed_template_file_is_refused_and_mended_code_gets_one_warning(project, caplog):
    (template := project.with_name("chat.jinja")).write_text(tiny.CHAT_TEMPLATE)
    arguments = project, "model.chat_template=chat.jinja"
    grouptune.train(*arguments, "run.steps=1")
    template.write_text(f"Hi {tiny.CHAT_TEMPLATE}")
    with pytest.raises(InputError, match=r"chat\.jinja \(model\.chat_template\) has changed"):
        grouptune.train(*arguments)
    template.write_text(tiny.CHAT_TEMPLATE)
    (code := project.with_name("my_rewards.py")).write_text(code.read_text().replace("/ 6", "/ 7"))
    grouptune.train(*arguments)
    grouptune.train(*arguments)
    assert caplog.text.count("my_rewards.py (rewards.0.use) has changed") == 1


@pytest.mark.slow
def test_a_picture_that_changed_under_its_path_is_refused(photo_project):
    grouptune.train(recipe := photo_project.with_stem("sft"), "run.steps=1")
    tiny_vision.photo(7).save(recipe.parent / "photos" / "1.png")
    with pytest.raises(InputError, match=r"the pictures of data\.train have changed"):
        grouptune.train(recipe)


def test_of_large_weights_only_a_sample_is_read(tmp_path, monkeypatch):
    from grouptune.models.loading import fingerprints
    from grouptune.models.loading.sources import Source

    def fingerprint(values):
        save_file({"weight": values, "scalar": torch.tensor(1.0).bfloat16()}, tmp_path / "model.safetensors")
        return fingerprints.network_fingerprint(Source(str(tmp_path)))

    monkeypatch.setattr(fingerprints, "WHOLE_BYTES", 2**20)
    (tmp_path / "config.json").write_text("{}")
    between, last = torch.zeros(2, 2**20)
    between[2**15] = last[-1] = 1
    start = fingerprint(torch.zeros(2**20))
    assert [start.changes(fingerprint(values.clone())) for values in (between, last)] == ["", "weights"]


ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name it: comment 1"}]


@pytest.mark.slow
def test_held_out_rows_that_an_earlier_stage_trained_on_are_counted(project, caplog):
    def warnings(*overrides, model="sft"):
        caplog.clear()
        grouptune.evaluate(project, f"model.name={model}", "sampling.max_tokens=1", *overrides)
        return re.findall(r"(\d+ of the \d+) held-out rows are among the training rows of \S+/(\w+),", caplog.text)

    grouptune.train(project.with_stem("sft"))  # on the comments 0 to 6
    assert warnings() == []
    project.with_name("mixed.csv").write_text("id,text,label\n1,comment 8,x\n2,comment  5 ,other\n3,comment 0,x\n")
    other = ("data.eval=mixed.csv", "data.prompt=Which? {text}", "seed=3", "data.seed=4")
    assert warnings(*other) == [("2 of the 3", "sft")]
    assert "mixed.csv, line 3" in caplog.text
    write_rows(project.with_name("renamed.jsonl"), [{"body": f"comment {n}", "label": "x"} for n in (6, 7)])
    assert warnings("data.eval=renamed.jsonl", "data.prompt={body}") == [("1 of the 2", "sft")]
    write_rows(project.with_name("chats.jsonl"), [{"prompt": chat, "label": "x"} for chat in (ASKED, ASKED[:1])])
    project.write_text(project.read_text().replace('prompt = "Name it: {text}"', ""))
    assert warnings("data.eval=chats.jsonl") == [("1 of the 2", "sft")]

    caplog.clear()
    grouptune.train(project, "model.name=sft", *other, "data.train=validation.jsonl")
    assert caplog.text.count("2 of the 3 held-out rows") == 1
    assert warnings(*other, "data.eval_trained_rows=true", model="run/checkpoint-2") == [
        ("1 of the 3", "run"),
        ("2 of the 3", "sft"),
    ]


@pytest.mark.slow
def test_stages_with_the_same_hold_out_share_no_rows_and_a_larger_one_is_counted(project, caplog):
    for recipe in (project, project.with_stem("sft")):
        recipe.write_text(recipe.read_text().replace('eval = "validation.jsonl"', "hold_out = 2"))
    grouptune.train(project.with_stem("sft"))
    grouptune.train(project, "model.name=sft", "seed=5", "run.steps=1")
    assert "among the training rows" not in caplog.text
    grouptune.train(project, "model.name=sft", "data.hold_out=5", "output_dir=other", "run.steps=1")
    assert "3 of the 5 held-out rows are among the training rows" in caplog.text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("x" * 300, "the name is too long. It has 300 bytes"),
        ("new/" + "é" * 150 + "/inner", "the name is too long. It has 300 bytes"),
        ("/".join(["x" * 200] * 25), "the path is too long"),
        ("train.jsonl/run", r"train\.jsonl is a file, so no folder can be made in it"),
        ("loop/run", "loop is a link that leads nowhere"),
        ("dangling", "is a link that leads nowhere"),
        ("/proc/run", "nothing can be written in /proc"),
    ],
    ids=lambda text: text[:16],
)
def test_an_impossible_folder_gets_its_true_cause(project, model_folder, name, cause):
    if name.startswith("/proc") and not os.path.isdir("/proc"):
        pytest.skip("needs a folder in which even root cannot write")
    project.with_name("loop").symlink_to("loop")
    project.with_name("dangling").symlink_to("gone/too")
    before, path = set(project.parent.iterdir()), project.parent / name
    script = SFTTrainer(model_folder, SFTConfig(str(project.parent), use_cpu=True, bf16=False), None, [{"text": "Hi"}])
    script.args.output_dir = str(path)
    for use in (
        lambda: grouptune.train(project, f"output_dir={name}"),
        lambda: grouptune.export(model_folder, path),
        script.train,
    ):
        with pytest.raises(InputError, match=cause) as refusal:
            use()
        assert len(str(refusal.value)) < 400
    assert set(project.parent.iterdir()) == before


def test_keep_best_can_be_added_and_removed_and_weighs_the_earlier_steps_too(sft, caplog):
    def kept(*overrides):
        final = grouptune.train(sft, "optimizer.learning_rate=1e-2", "run.keep_checkpoints=9", *overrides).model_dir
        weights, saved = final / "model.safetensors", final.parent.glob("checkpoint-*/model.safetensors")
        return [file.parent.name for file in saved if file.read_bytes() == weights.read_bytes()]

    # The held-out answers are unlike the training ones, so each step makes their loss worse.
    write_rows(sft.with_name("validation.jsonl"), [{"text": "comment", "label": "QRSTUVW" * 9}])
    assert kept() == ["checkpoint-2"]
    assert kept("run.steps=4", "run.keep_best=eval_loss") == ["checkpoint-2"]
    assert "Step 0 had the best eval_loss so far, but has no checkpoint" in caplog.text
    assert kept("run.steps=4") == ["checkpoint-4"]
    assert kept("run.steps=4", "run.keep_best=eval_loss") == ["checkpoint-2"]
    with pytest.raises(InputError, match=r"no metric 'eval_los'.*eval_loss"):
        kept("run.steps=4", "run.keep_best=eval_los")


def test_a_run_of_format_1_is_watched_once_it_has_resumed(tmp_path):
    project = shutil.copytree(Path(__file__).parents[1] / "format-1", tmp_path / "project")
    grouptune.train(project / "recipe.toml", "run.steps=4")
    edit(project / "model" / "config.json", rms_norm_eps=0.1)
    with pytest.raises(InputError, match=r"starting model and KL reference .* in its config"):
        grouptune.train(project / "recipe.toml", "run.steps=4")


@pytest.mark.parametrize("base", ["start", "sft"])
def test_an_adapter_finds_its_base_after_the_project_has_moved(sft, base, tmp_path_factory):
    if base == "sft":
        grouptune.train(sft)
    grouptune.train(sft, f"model.name={base}", "adapter.rank=2", "output_dir=lora")
    grouptune.export(sft.with_name("lora"), sft.with_name("before"))
    moved = sft.parent.rename(tmp_path_factory.mktemp("elsewhere") / "project")
    grouptune.export(moved / "lora", moved / "after")
    assert weights_of(moved / "after") == weights_of(moved / "before")
    if base == "start":
        nudge(moved / "start")
        with pytest.raises(InputError, match="has changed since the adapter was trained"):
            grouptune.export(moved / "lora", moved / "wrong")
