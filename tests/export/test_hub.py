"""Loading from the Hub, which a local server plays, and uploading to that or to a mock of its client."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import tiny
import torch
from huggingface_hub import HfApi, ModelCard, constants
from peft import LoraConfig
from tiny_hub import TinyHub
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import grouptune
from grouptune.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

TEXTS = [{"text": "Some text"}] * 2
TOKEN = "a-secret-of-ours"


@pytest.fixture
def hub(tmp_path, monkeypatch, model_folder):
    """It has me/base, whose revision "old" has other weights: its final norm is 2."""
    server = TinyHub(tmp_path / "hub")
    for revision in ("main", "old"):
        shutil.copytree(model_folder, server.folder / "me/base" / revision)
    old = AutoModelForCausalLM.from_pretrained(model_folder)
    torch.nn.init.constant_(old.model.norm.weight, 2)
    old.save_pretrained(server.folder / "me/base/old")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
    settings = {"ENDPOINT": server.address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.address)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # a client keeps its address
    yield server
    server.shutdown()
    server.server_close()


def sft(model, folder, adapter=None, steps=1, **options):
    args = SFTConfig(str(folder), use_cpu=True, bf16=False, max_steps=steps, **options)
    return SFTTrainer(model, args, None, TEXTS, peft_config=adapter)


def norm(model):
    return next(values for name, values in model.named_parameters() if name.endswith("model.norm.weight")).mean().item()


def test_a_recipes_revision_follows_its_adapter_into_the_export(hub, project):
    recipe, overrides = project.with_stem("sft"), ("model.name=me/base", "model.revision=old", "adapter.rank=2")
    result = grouptune.train(recipe, *overrides)
    assert json.loads((result.model_dir / "adapter_config.json").read_text())["revision"] == "old"
    grouptune.export(result.model_dir, project.with_name("plain"))
    assert norm(AutoModelForCausalLM.from_pretrained(project.with_name("plain"))) == 2
    assert not [path for path in hub.requests if "/main/" in path]
    with pytest.raises(grouptune.InputError, match=r"model\.revision was 'old'"):
        grouptune.train(recipe, *overrides, "model.revision=main")


@pytest.mark.slow
def test_a_model_that_changed_on_the_hub_is_noticed_and_its_old_commit_named(hub, project):
    def move_main(to):
        (hub.folder / "me/base/main").unlink(missing_ok=True)
        (hub.folder / "me/base/main").symlink_to(to)
        return next(commit for commit, path in hub.commits("me/base") if path.name == to)

    shutil.copytree((hub.folder / "me/base/main").rename(hub.folder / "me/base/first"), hub.folder / "me/base/same")
    move_main("first")
    arguments = project.with_stem("sft"), "model.name=me/base", "adapter.rank=2"
    grouptune.train(*arguments, "run.steps=1")
    commit = move_main("same")  # as when only its README has changed
    final = grouptune.train(*arguments).model_dir
    move_main("old")
    with pytest.raises(grouptune.InputError, match=f"me/base .*has changed .*in its weights.*{commit}"):
        grouptune.train(*arguments, "run.steps=3")
    with pytest.raises(grouptune.InputError, match=f'has changed .*in its weights. Set "revision": "{commit}"'):
        grouptune.export(final, project.with_name("plain"))
    grouptune.train(*arguments, "run.steps=3", f"model.revision={commit}")
    grouptune.export(final, project.with_name("plain"))
    assert norm(AutoModelForCausalLM.from_pretrained(project.with_name("plain"))) == 1
    assert ModelCard.load(project.with_name("plain") / "README.md").data.base_model == "me/base"


def test_an_export_is_pushed_privately_and_replaces_an_earlier_model(hub, model_folder, tmp_path):
    (stored := hub.folder / "me/tuned/main").mkdir(parents=True)
    for name in ("adapter_config.json", "LICENSE"):
        (stored / name).write_text("{}")
    grouptune.export(model_folder, tmp_path / "plain", push_to_hub="tuned")
    grouptune.export(model_folder, tmp_path / "other", push_to_hub="team/open", public=True)
    assert hub.private == {"me/tuned": True, "team/open": False}
    sent, written = ({file.name: file.read_bytes() for file in f.iterdir()} for f in (stored, tmp_path / "plain"))
    assert sent == written | {"LICENSE": b"{}"}
    assert norm(AutoModelForCausalLM.from_pretrained("me/tuned")) == 1


def test_a_push_that_cannot_work_is_refused_first_and_one_that_fails_keeps_the_folder(hub, model_folder, tmp_path):
    hub.token = TOKEN
    for name, cause in (("me/tuned", "403"), ("not a name", "Repo id")):
        with pytest.raises(grouptune.InputError, match=f"cannot push to '{name}'.*{cause}.*hf auth login"):
            grouptune.export(model_folder, tmp_path / "plain", push_to_hub=name)
    assert not (tmp_path / "plain").exists()
    hub.token, hub.refuses_commits = None, True
    with pytest.raises(grouptune.TrainingError, match=r"pushing it failed.*hf upload me/tuned"):
        grouptune.export(model_folder, tmp_path / "plain", push_to_hub="me/tuned")
    assert (tmp_path / "plain" / "model.safetensors").is_file()


def test_a_public_repository_is_pushed_to_only_on_request(hub, model_folder, tmp_path):
    hub.private["me/open"] = False
    with pytest.raises(grouptune.InputError, match=r"me/open exists on the Hub and is public.*add --public"):
        grouptune.export(model_folder, tmp_path / "plain", push_to_hub="open")
    trainer = sft(model_folder, tmp_path / "run", push_to_hub=True, hub_model_id="me/open", hub_private_repo=True)
    for push in (trainer.train, trainer.push_to_hub):
        with pytest.raises(grouptune.InputError, match=r"is public.*hub_private_repo=False"):
            push()
    assert (list(hub.folder.glob("me/open/main/*")), (tmp_path / "plain").exists()) == ([], False)
    grouptune.export(model_folder, tmp_path / "plain", push_to_hub="open", public=True)
    assert (hub.folder / "me/open/main/model.safetensors").is_file()


def test_a_private_repository_is_not_published_and_the_user_is_told(hub, model_folder, tmp_path, caplog):
    hub.private["me/closed"] = True
    grouptune.export(model_folder, tmp_path / "plain", push_to_hub="me/closed", public=True)
    assert hub.private == {"me/closed": True}
    assert "me/closed stays private" in caplog.text


def test_a_read_only_token_is_refused_before_any_work(hub, model_folder, tmp_path):
    hub.private["me/tuned"], hub.is_read_only = True, True
    with pytest.raises(grouptune.InputError, match=r"cannot push to 'me/tuned'.*403.*a token that may write"):
        grouptune.export(model_folder, tmp_path / "plain", push_to_hub="me/tuned")
    assert not (tmp_path / "plain").exists()
    trainer = sft(model_folder, tmp_path / "run", push_to_hub=True, hub_model_id="me/tuned")
    with pytest.raises(grouptune.InputError, match=r"403.*a token that may write"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_token_subfolder_and_revision_reach_every_load_and_then_the_cache_is_enough(hub, tmp_path):
    hub.token = TOKEN
    first = sft("me/base", tmp_path / "run", LoraConfig(r=2, revision="old"), model_init_kwargs={"token": TOKEN})
    first.train()
    first.save_model(saved := hub.folder / "me/adapter/v1/inner")
    for file in saved.glob("tokenizer*"):  # so that the base's is needed
        file.unlink()
    options = {"token": TOKEN, "revision": "v1", "subfolder": "inner", "cache_dir": str(tmp_path / "own")}
    second = sft("me/adapter", tmp_path / "second", model_init_kwargs=options)
    assert norm(second.model) == 2
    assert_close(second.model.state_dict(), first.model.state_dict())

    hub.requests.clear()
    offline = sft("me/adapter", tmp_path / "third", model_init_kwargs=options | {"local_files_only": True})
    offline.train()
    assert (norm(offline.model), hub.requests) == (2, [])
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_a_models_subfolder_holds_its_tokenizer_too(hub, tmp_path):
    tiny.save_model(hub.folder / "me/nested/main/inner")
    for name in ("me/nested", str(hub.folder / "me/nested/main")):
        assert sft(name, tmp_path / "run", model_init_kwargs={"subfolder": "inner"}).processing_class.chat_template


def test_a_gated_or_missing_model_says_where_and_how_to_log_in(hub, project):
    with pytest.raises(grouptune.InputError, match=r"me/none: .* neither a folder nor a model .*hf auth login"):
        grouptune.train(project, "model.name=me/none")
    hub.token = TOKEN
    advice = f"gated. Ask for access at {hub.address}/me/base, and then log in"
    with pytest.raises(grouptune.InputError, match=advice):
        grouptune.train(project, "model.name=me/base")
    with pytest.raises(grouptune.InputError, match=advice):
        sft("me/base", project.with_name("script"))


@pytest.fixture
def api(monkeypatch):
    client = create_autospec(HfApi, instance=True)
    client.create_repo.side_effect = lambda name, **_: SimpleNamespace(repo_id=f"me/{name.rpartition('/')[2]}")
    client.token = None
    monkeypatch.setattr("grouptune.trl.run.hub.HfApi", lambda token: client)
    return client


def test_a_failed_upload_is_tried_again_and_the_training_goes_on(api, model_folder, tmp_path, caplog):
    outage = ConnectionError(f"no route for {TOKEN}")
    api.upload_folder.side_effect = [outage, outage, None, None, outage, None, outage, outage]
    options = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "save_steps": 1, "hub_token": TOKEN}
    trainer = sft(model_folder, tmp_path / "run", LoraConfig(r=2), steps=2, hub_revision="trial", **options)
    assert trainer.train().global_step == 2
    sent = [(c.kwargs["folder_path"].name[-1], c.kwargs.get("path_in_repo")) for c in api.upload_folder.call_args_list]
    assert sent[2:] == [("2", None), ("1", "checkpoint-1"), ("2", "checkpoint-2"), ("2", "checkpoint-2")]
    api.create_branch.assert_called_with("me/run", branch="trial", exist_ok=True)
    trainer.save_model()
    assert (caplog.text.count("failed: no route for ***"), TOKEN in caplog.text) == (4, False)
    with pytest.raises(ConnectionError):  # the script asked for this one, and must not think that it worked
        trainer.push_to_hub(tags="mine", license="mit", dataset_tags=["me/rows"], finetuned_from="base")
    card = ModelCard.load(tmp_path / "run" / "README.md").data
    assert {"grouptune", "sft", "mine"} <= set(card.tags)
    assert (trainer.hub_model_id, card.license, card.datasets) == ("me/run", "mit", ["me/rows"])


def test_answers_go_to_the_data_set_that_is_named_for_them(api, model_folder, tmp_path):
    args = GRPOConfig(str(tmp_path), max_steps=1, max_completion_length=2, log_completions_hub_repo="answers")
    GRPOTrainer(model_folder, lambda prompts, **_: [0.0] * len(prompts), args, [{"prompt": "Q"}]).train()
    api.upload_folder.assert_called_with(repo_id="me/answers", repo_type="dataset", folder_path=tmp_path / "samples")
