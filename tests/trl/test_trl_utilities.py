"""The installed TRL's own scripts, and what scripts use around a trainer. TRL is the oracle."""

import dataclasses
import importlib
import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import trl
import yaml
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import grouptune.trl
from grouptune import InputError
from grouptune.core.files import PARTIAL
from grouptune.trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser

PLAIN = {"use_cpu": True, "bf16": False, "max_steps": 2, "learning_rate": 1e-2}
TEXTS = [{"text": f"Text {number}"} for number in range(4)]
PROMPTS = [{"prompt": f"Q{number}"} for number in range(4)]
ROWS = {
    "sft": TEXTS,
    "grpo": PROMPTS,
    "dpo": [{"prompt": f"Q{number}", "chosen": " yes", "rejected": " no"} for number in range(4)],
    "kto": [{"prompt": f"Q{number}", "completion": f" {number}", "label": number < 2} for number in range(4)],
    "reward": [{"chosen": f"Q{number} yes", "rejected": f"Q{number} no"} for number in range(4)],
    "rloo": PROMPTS,
    "distillation": PROMPTS,
}


def odd(completion_ids, **_):
    return [sum(token % 2 for token in ids) for ids in completion_ids]


def turn(role, content):
    return [{"role": role, "content": content}]


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.parametrize(
    "name", [*list(ROWS)[:4], *(pytest.param(name, marks=pytest.mark.slow) for name in list(ROWS)[4:])]
)
def test_trls_own_script_trains_from_a_yaml_file_and_saves(name, model_folder, tmp_path, monkeypatch):
    source = (Path(trl.__file__).parent / "scripts" / f"{name}.py").read_text(encoding="utf-8")
    (script := tmp_path / "script.py").write_text(re.sub(r"\bfrom trl\b", "from grouptune.trl", source), "utf-8")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[name] * 2)))
    config = {**PLAIN, "model_name_or_path": model_folder, "output_dir": "out", "learning_rate": "1e-2"}
    config |= {"datasets": [{"path": "json", "data_files": "rows.jsonl"}], "test_split_size": 0.25}
    config |= {"eval_strategy": "steps", "eval_steps": 2, "per_device_train_batch_size": 4}
    if name == "distillation":
        config |= {
            "teacher_model_name_or_path": tiny.save_model(tmp_path / "teacher", "qwen2"),
            "max_completion_length": 4,
        }
    if name in ("grpo", "rloo"):
        config |= {"reward_funcs": [f"{__name__}.odd"], "num_generations": 4, "max_completion_length": 4}
        config |= {"use_peft": True, "lora_target_modules": "all-linear"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["script.py", "--config", "config.yaml", "--max_steps", "3"])
    runpy.run_path(str(script), run_name="__main__")
    ids = torch.arange(4, 20)[None]
    kind = AutoModelForSequenceClassification if name == "reward" else AutoModelForCausalLM
    start, trained = (kind.from_pretrained(folder).base_model(ids)[0] for folder in (model_folder, "out"))
    assert not torch.allclose(trained, start, atol=1e-3)
    assert json.loads(Path("out/trainer_state.json").read_text())["global_step"] == 3


@pytest.mark.parametrize("name", ["ModelConfig", "ScriptArguments", "DatasetMixtureConfig"])
def test_the_scripts_options_have_trls_defaults(name):
    ours, theirs = (vars(getattr(module, name)()) for module in (grouptune.trl, trl))
    assert theirs.items() <= ours.items()


@pytest.mark.parametrize("targets", [["q_proj"], ["all-linear"], ["q_proj", "v_proj"]])
def test_a_command_line_means_the_same_adapter_and_rounding(targets):
    words = ["--use_peft", "--lora_r", "4", "--use_dora", "--load_in_4bit", "--dtype", "bfloat16", "--use_cpu"]
    words += ["--max_length", "none", "--model_init_kwargs", '{"revision": "b"}', "--lora_target_modules", *targets]
    results = []
    for module in (grouptune.trl, trl):
        model, config = module.TrlParser((module.ModelConfig, module.SFTConfig)).parse_args_and_config(words)
        adapter, rounding = module.get_peft_config(model), module.get_quantization_config(model)
        results.append((adapter.to_dict(), rounding.to_dict(), config.max_length, config.model_init_kwargs))
    assert results[0] == results[1]


def test_a_yaml_files_unknown_keys_environment_and_older_names(tmp_path, caplog):
    @dataclasses.dataclass
    class Mine(ScriptArguments):
        max_seq_length: int = 7

    file = tmp_path / "config.yaml"
    file.write_text("env: {MINE: 1}\nlora_rr: 2\nmax_seq_length: 9\ntrust_remote_code: true\ntorch_dtype: bfloat16")
    parser, words = TrlParser([SFTConfig, Mine, ModelConfig]), [f"--config={file}", "--use_cpu", "--bf16"]
    with pytest.raises(InputError, match=r"lora_rr\. Did you mean 'lora_r'"):
        parser.parse_args_and_config(words)
    config, mine, model = parser.parse_args_and_config(words, fail_with_unknown_args=False)
    assert "lora_rr" in caplog.text
    assert (os.environ["MINE"], mine.max_seq_length, config.max_length, config.bf16) == ("1", 9, 1024, True)
    assert (model.trust_remote_code, model.dtype) == (True, "bfloat16")
    assert parser.parse_args_and_config([*words, "--other"], True)[-1] == ["--lora_rr", "2", "--other"]
    file.write_text("hub_token: [a-secret")
    with pytest.raises(InputError, match=r"not valid YAML at line 1$"):
        parser.parse_args_and_config(words)


def test_a_mixture_has_trls_rows(monkeypatch):
    def load_dataset(path, *_, **__):
        return Dataset.from_dict({"text": [f"{path}{n}" for n in range(20)], path: [0] * 20})

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    parts = [{"path": name, "columns": ["text"], "fraction": share} for name, share in (("a", 3), ("b", 1))]
    ours, theirs = (module.get_dataset(module.DatasetMixtureConfig(list(parts))) for module in (grouptune.trl, trl))
    assert ours["train"].to_dict() == theirs["train"].to_dict()
    assert len(ours["train"]) == 27


PAIR = {"chosen": turn("assistant", "Yes"), "rejected": turn("assistant", "No")}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turn("user", "Q") + turn("assistant", "A")},
        {"prompt": turn("user", "Q") + turn("assistant", "So")},
        {"prompt": turn("user", "Q"), "completion": turn("assistant", "A"), "label": False},
        {"prompt": turn("user", "Q"), **PAIR},
        {key: turn("user", "Q") + answer for key, answer in PAIR.items()},
        {"chosen": "It is blue.", "rejected": "It is green."},
        {"conversations": [{"from": "human", "value": "Q"}]},
    ],
)
def test_rows_are_reshaped_as_in_trl(row):
    def reshaped(module):
        names = ("is_conversational", "is_conversational_from_value", "maybe_extract_prompt", "maybe_convert_to_chatml")
        results = [getattr(module, name)(json.loads(json.dumps(row))) for name in names]
        unpaired = module.maybe_unpair_preference_dataset(Dataset.from_list([row] * 2)).to_dict()
        return results, unpaired, module.maybe_apply_chat_template(row, tiny.make_tokenizer())

    assert reshaped(grouptune.trl) == reshaped(trl)


@pytest.mark.parametrize(
    "path", ["scripts.utils", "trainer.grpo_config", "trainer.sft_trainer", "trainer.utils", "data_utils"]
)
def test_names_come_from_trls_inner_modules_too(path):
    ours, theirs = (importlib.import_module(f"{package}.{path}") for package in ("grouptune.trl", "trl"))
    shared = set(grouptune.trl.__all__) & vars(theirs).keys()
    assert shared
    assert all(getattr(ours, name) is getattr(grouptune.trl, name) for name in shared)


@pytest.mark.parametrize("module", [trl, grouptune.trl], ids=lambda module: module.__name__)
def test_a_config_may_be_a_subclass_with_fields_of_its_own(module, model_folder, tmp_path):
    @dataclasses.dataclass
    class Mine(module.GRPOConfig):
        system_prompt: str = ""

    args = Mine(str(tmp_path), **PLAIN, max_completion_length=3, system_prompt="Be brief")
    trainer = GRPOTrainer(model_folder, odd, args, ROWS["grpo"])
    args.max_steps = 1
    assert (trainer.train().global_step, trainer.args.system_prompt, trainer.num_generations) == (1, "Be brief", 8)


def test_a_subclass_may_have_its_own_constructor_and_another_trainers_config_is_refused():
    class Mine(SFTConfig):
        def __init__(self, flavour, **options):
            super().__init__(**options)
            self.flavour = flavour

    assert SFTConfig.of(Mine(flavour="sweet", output_dir="nowhere")).flavour == "sweet"
    with pytest.raises(InputError, match="SFTConfig has no option"):
        SFTConfig.of(GRPOConfig("nowhere", beta=0.1))


def test_what_a_script_reads_during_and_after_training_is_as_in_trl(model_folder, tmp_path):
    class Rates(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, lr_scheduler, optimizer, **_):
            rates.append((lr_scheduler.get_last_lr()[0], optimizer.param_groups[0]["lr"]))

    seen = []
    for module in (grouptune.trl, trl):
        rates, args = [], module.SFTConfig(str(tmp_path / module.__name__), **PLAIN | {"max_steps": 4}, warmup_steps=2)
        trainer = module.SFTTrainer(model_folder, args, None, Dataset.from_list(TEXTS), callbacks=[Rates()])
        before = trainer.optimizer, trainer.lr_scheduler, trainer.hub_model_id
        trainer.train()
        trainer.log({"mine": 1.0})
        accelerator, (*_, summary, mine) = trainer.accelerator, trainer.state.log_history
        with accelerator.main_process_first():
            accelerator.wait_for_everyone()
        flags = accelerator.is_main_process, accelerator.num_processes, trainer.is_fsdp_enabled, trainer.is_in_train
        gathered = accelerator.gather(torch.ones(2)).tolist(), accelerator.gather_for_metrics(["a"])
        assert accelerator.unwrap_model(trainer.model_wrapped) is trainer.model
        assert "sft" in trainer.model.model_tags
        assert summary["mean_token_accuracy"] > 0  # of steps that no row has logged
        seen.append((before, rates, flags, gathered, mine["step"], "loss" in summary, trainer.get_learning_rates()))
    assert seen[0] == seen[1]


class StopAtOne(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = True


@pytest.mark.parametrize(("strategy", "callbacks"), [("no", []), ("steps", [StopAtOne])])
def test_a_model_without_a_checkpoint_is_on_disk_until_the_script_saves(strategy, callbacks, model_folder, tmp_path):
    args, spare = SFTConfig(str(tmp_path), **PLAIN, save_strategy=strategy), tmp_path / "_last-model"
    trainer = SFTTrainer(model_folder, args, None, TEXTS, callbacks=callbacks)
    trainer.train()
    with pytest.raises(AttributeError, match="accelerator has no 'backward'"):
        trainer.accelerator.backward(0)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(spare).state_dict(), trainer.model.state_dict())
    assert not list(tmp_path.glob("checkpoint-*"))
    trainer.save_model(spare)
    assert spare.is_dir()
    trainer.save_model()
    assert not spare.exists()


def test_a_second_run_does_not_overwrite_the_only_copy_of_the_first(model_folder, tmp_path):
    for rate in (1e-2, 0.0):
        args = SFTConfig(str(tmp_path), **PLAIN | {"learning_rate": rate}, save_strategy="no")
        SFTTrainer(model_folder, args, None, TEXTS).train()
    first, second = (AutoModelForCausalLM.from_pretrained(tmp_path / p / "_last-model") for p in ("_earlier-1", "."))
    assert not first.lm_head.weight.equal(second.lm_head.weight)


def test_a_model_with_a_checkpoint_gets_no_spare_copy_and_a_scripts_own_weights_are_saved(model_folder, tmp_path):
    trainer = SFTTrainer(model_folder, SFTConfig(str(tmp_path), **PLAIN), None, TEXTS)
    trainer.train()
    assert [path.name for path in tmp_path.iterdir() if (path / "config.json").exists()] == ["checkpoint-2"]
    trainer._save(tmp_path, state_dict={name: 0 * values for name, values in trainer.model.state_dict().items()})
    assert not AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.any()


def test_a_spare_copy_that_cannot_be_written_does_not_end_the_script(model_folder, tmp_path, caplog):
    (tmp_path / f"_last-model{PARTIAL}").touch()
    trainer = SFTTrainer(model_folder, SFTConfig(str(tmp_path), **PLAIN, save_strategy="no"), None, TEXTS)
    assert trainer.train().global_step == 2
    assert "No spare copy" in caplog.text


def test_early_stopping_keeps_its_count_across_a_resume(model_folder, tmp_path):
    def train(steps, resume):
        options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "loss"}
        options |= {"max_steps": steps, "learning_rate": 0.0, "restore_callback_states_from_checkpoint": True}
        args, stopping = SFTConfig(str(tmp_path), **PLAIN | options), transformers.EarlyStoppingCallback(3)
        return SFTTrainer(model_folder, args, None, TEXTS, TEXTS, callbacks=[stopping]).train(resume).global_step

    assert (train(3, None), train(20, True)) == (3, 4)


def test_trackers_never_see_a_token_among_the_options_for_loading(tmp_path):
    args = SFTConfig(str(tmp_path), model_init_kwargs={"token": "hf_secret", "revision": "main"})
    assert "hf_secret" not in args.to_json_string() + str(args.to_sanitized_dict())
    assert args.model_init_kwargs == {"token": "hf_secret", "revision": "main"}
