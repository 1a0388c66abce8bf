"""What a TRL script does with its trainer."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import tiny
import torch
import transformers
from datasets import Dataset
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from grouptune import InputError, export
from grouptune.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from grouptune.trl.rewards import think_format_reward

SCRIPTS = Path(__file__).parents[1] / "scripts"
PROMPTS = Dataset.from_dict({"prompt": [f"Q{number}" for number in range(6)]})
TEXTS = Dataset.from_dict({"text": [f"Text {'x' * number}" for number in range(8)]})
PLAIN = {"use_cpu": True, "bf16": False, "logging_steps": 1, "learning_rate": 1e-2}


def odd(completion_ids, **_):
    return [sum(token % 2 for token in ids) for ids in completion_ids]


@pytest.fixture
def grpo(model_folder, tmp_path):
    def build(reward=odd, rows=PROMPTS, eval_dataset=None, callbacks=None, peft_config=None, **options):
        options = {**PLAIN, "num_generations": 4, "max_completion_length": 4, "max_steps": 4, **options}
        args = GRPOConfig(**{"output_dir": str(tmp_path / "run"), **options})
        return GRPOTrainer(model_folder, reward, args, rows, eval_dataset, callbacks=callbacks, peft_config=peft_config)

    return build


@pytest.fixture
def sft(model_folder, tmp_path):
    def build(model=model_folder, rows=TEXTS, eval_dataset=None, callbacks=None, **options):
        args = SFTConfig(
            str(tmp_path / "run"), **{**PLAIN, "per_device_train_batch_size": 2, "max_steps": 4, **options}
        )
        return SFTTrainer(model, args, None, rows, eval_dataset, callbacks=callbacks)

    return build


def column(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


def switched(script):
    return script.read_text().replace("from trl", "from grouptune.trl")


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
def test_a_script_runs_under_both_imports(script, model_folder, tmp_path, monkeypatch):
    AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1).save_pretrained(tmp_path / "judge")
    tiny.make_tokenizer().save_pretrained(tmp_path / "judge")
    start, ids = AutoModelForCausalLM.from_pretrained(model_folder), torch.arange(4, 20)[None]
    outcomes = []
    for name, code in (("ours", switched(script)), ("theirs", script.read_text())):
        monkeypatch.setattr(sys, "argv", ["script", model_folder, str(tmp_path / name), str(tmp_path / "judge")])
        exec(code, variables := {})
        history = variables["trainer"].state.log_history
        outcomes.append(
            {
                "rows": [(row["step"], "eval_runtime" in row, "train_runtime" in row) for row in history],
                "rewards": {key for row in history for key in row if "rewards/" in key and key.endswith("/mean")},
                "checkpoints": checkpoints(tmp_path / name),
            }
        )
        trained = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert not torch.allclose(trained(ids).logits, start(ids).logits, atol=1e-3)
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template
    assert outcomes[0] == outcomes[1]


@pytest.mark.slow
def test_trl_need_not_be_installed(model_folder, tmp_path):
    code = "import sys; sys.modules['trl'] = None\n" + switched(SCRIPTS / "grpo_lora.py")
    subprocess.run([sys.executable, "-c", code, model_folder, tmp_path], check=True, capture_output=True)
    assert (tmp_path / "adapter_model.safetensors").is_file()


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


@pytest.mark.parametrize(
    "options",
    [
        {"num_iterations": 2, "logging_steps": 2},  # stops between two updates on one batch, and between two logs
        {"peft_config": LoraConfig(r=2, target_modules="all-linear")},
        {"optim": "adamw_8bit"},
    ],
    ids=["iterations", "lora", "8-bit"],
)
def test_a_callback_saves_and_stops_and_the_script_resumes_exactly(grpo, tmp_path, options):
    options = {"max_steps": 6, "beta": 0.1, **options}
    whole = grpo(output_dir=str(tmp_path / "whole"), **options)
    expected = whole.train()
    assert grpo(callbacks=[StopAt(3)], **options).train().global_step == 3
    resumed = grpo(**options)
    assert resumed.train(resume_from_checkpoint=True).training_loss == expected.training_loss
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert [column(resumed, name) for name in ("kl", "loss")] == [column(whole, name) for name in ("kl", "loss")]


def test_checkpoints_that_cannot_be_resumed_say_why(sft, tmp_path):
    with pytest.raises(InputError, match="no whole checkpoint"):
        sft().train(resume_from_checkpoint=True)
    sft(save_only_model=True).train()
    with pytest.raises(InputError, match="no optimizer"):
        sft().train(resume_from_checkpoint=tmp_path / "run" / "checkpoint-4")
    (tmp_path / "run" / "checkpoint-9").mkdir()
    (tmp_path / "run" / "checkpoint-9" / "optimizer.pt").touch()
    with pytest.raises(InputError, match="another trainer"):
        sft().train(resume_from_checkpoint=True)


def test_a_second_run_sets_the_first_ones_checkpoints_aside(sft, tmp_path):
    sft().train()
    sft(max_steps=2).train()
    assert (checkpoints(tmp_path / "run"), checkpoints(tmp_path / "run" / "_earlier-1")) == (
        ["checkpoint-2"],
        ["checkpoint-4"],
    )


def test_early_stopping_ends_with_the_best_model(sft, tmp_path):
    other = Dataset.from_dict({"text": ["0123456789"]})
    options = {"max_steps": 50, "eval_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "other_loss", "eval_on_start": True}
    trainer = sft(
        eval_dataset={"same": TEXTS, "other": other}, callbacks=[transformers.EarlyStoppingCallback(2)], **options
    )
    last = trainer.train().global_step
    losses = column(trainer, "eval_other_loss")
    assert losses.index(min(losses)) == trainer.state.best_global_step == last - 2
    assert checkpoints(tmp_path / "run") == [f"checkpoint-{last - 2}", f"checkpoint-{last}"]
    assert trainer.evaluate("other", metric_key_prefix="test")["test_loss"] == pytest.approx(min(losses))


def test_a_callback_may_evaluate_and_save_while_training(sft, tmp_path):
    class Peek(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.evaluate(TEXTS)
            trainer.save_model(tmp_path / "peek")

    trainer = sft(callbacks=[Peek()], bf16=True)
    trainer.train()
    assert column(trainer, "eval_loss") == sorted(column(trainer, "eval_loss"), reverse=True)
    assert len(column(trainer, "eval_mean_token_accuracy")) == 4
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "peek").state_dict(), trainer.model.state_dict())


def test_a_bf16_model_keeps_updates_that_bf16_cannot_hold(sft, model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    sft(model, learning_rate=1e-6).train()
    assert 0 < (model.model.norm.weight - 1).abs().max() < 1e-5


def test_a_model_with_transformers_own_checkpointing_trains_the_same(sft, model_folder):
    plain, marked = (AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    marked.gradient_checkpointing_enable()
    for model in (plain, marked):
        sft(model, adam_epsilon=1e-3).train()
    assert_close(marked.state_dict(), plain.state_dict())


def test_qlora_as_its_tutorials_write_it(model_folder, tmp_path):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loaded = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=quantization, device_map="cpu")
    curves = []
    for model, more in ((prepare_model_for_kbit_training(loaded), None), (model_folder, quantization)):
        args = GRPOConfig(
            str(tmp_path), **PLAIN, max_completion_length=4, max_steps=3, beta=0.1, optim="paged_adamw_8bit"
        )
        adapter = LoraConfig(r=2, target_modules="all-linear")
        trainer = GRPOTrainer(model, odd, args, PROMPTS, peft_config=adapter, quantization_config=more)
        trainer.train()
        curves.append(column(trainer, "kl"))
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)
    assert curves[0][0] < 1e-6 < curves[0][-1]


def test_streams_sharegpt_rows_and_plain_training_arguments(model_folder, tmp_path):
    chats = [[("user", f"Q{n}"), ("assistant", "A")] for n in range(4)]
    messages = Dataset.from_dict({"messages": [[{"role": r, "content": c} for r, c in chat] for chat in chats]})
    sharegpt = Dataset.from_dict({"conversations": [[{"from": r, "value": c} for r, c in chat] for chat in chats]})
    losses = []
    for rows in (messages, sharegpt.to_iterable_dataset().repeat(None)):
        options = {"max_steps": 3, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
        trainer = SFTTrainer(
            model_folder, transformers.TrainingArguments(str(tmp_path), **PLAIN, **options), None, rows
        )
        losses.append(trainer.train().training_loss)
    assert losses[0] == losses[1]


def test_packed_rows_do_not_see_each_other(sft):
    packed = sft(packing=True, max_length=200, per_device_train_batch_size=1)
    apart = sft(per_device_train_batch_size=len(TEXTS))
    assert packed.train().training_loss == pytest.approx(apart.train().training_loss, abs=1e-5)
    assert packed.state.epoch == 4


def test_another_models_chat_template_brings_its_tokens(sft, tmp_path):
    donor = tiny.make_tokenizer(tiny.CHAT_TEMPLATE.replace("<|im_end|>", "<|done|>"))
    donor.add_special_tokens({"eos_token": "<|done|>"})
    donor.save_pretrained(tmp_path / "donor")
    small = tiny.save_model(tmp_path / "small", vocab_size=len(donor) - 1)
    rows = Dataset.from_dict({"messages": [[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]]})
    trainer = sft(small, rows, chat_template_path=str(tmp_path / "donor"))
    trainer.train()
    trainer.save_model()
    assert donor.eos_token_id in AutoModelForCausalLM.from_pretrained(tmp_path / "run").generation_config.eos_token_id


def test_max_prompt_length_keeps_the_end_of_a_prompt(grpo):
    rows = Dataset.from_dict({"prompt": ["x" * 50 + "end"] * 2})
    trainer = grpo(rows=rows, max_prompt_length=3, max_steps=1, max_completion_length=1)
    trainer.train()
    assert column(trainer, "num_tokens") == [8 * (3 + 1)]


def test_an_option_that_is_set_late_is_still_refused(sft):
    trainer = sft()
    trainer.args.deepspeed = "zero3.json"
    with pytest.raises(InputError, match="deepspeed"):
        trainer.train()


def test_a_think_tag_that_the_template_wrote_counts():
    answers = [[{"role": "assistant", "content": "so</think>4"}]] * 2
    assert think_format_reward(answers, lead_ins=["<think>\n", ""]) == [1, 0]


def test_tensorboard_gets_metrics_and_answers(grpo, tmp_path, capsys):
    grpo(
        report_to="tensorboard", logging_dir=str(tmp_path / "board"), log_completions=True, num_completions_to_print=3
    ).train()
    events = b"".join(path.read_bytes() for path in (tmp_path / "board").rglob("events.*"))
    assert (events.count(b"train/rewards/odd/mean"), events.count(b"completions/text_summary")) == (4, 4)
    assert capsys.readouterr().err.count("\n  reward ") == 4 * 3


@pytest.mark.parametrize(("strategy", "uploads"), [("end", 1), ("every_save", 3), ("checkpoint", 5)])
def test_pushing_sends_the_model_and_no_answers(grpo, monkeypatch, strategy, uploads):
    api, sent = create_autospec(HfApi, instance=True), []

    def upload_folder(folder_path, ignore_patterns, **_):
        files = [path.relative_to(folder_path).as_posix() for path in folder_path.rglob("*") if path.is_file()]
        sent.append(set(filter_repo_objects(files, ignore_patterns=ignore_patterns)))

    api.upload_folder.side_effect, api.create_repo.return_value = upload_folder, SimpleNamespace(repo_id="me/mine")
    monkeypatch.setattr("grouptune.trl.run.hub.HfApi", lambda token: api)
    trainer = grpo(push_to_hub=True, hub_model_id="mine", hub_private_repo=True, hub_strategy=strategy, save_steps=2)
    trainer.train()
    trainer.push_to_hub(dataset_name="me/rows")
    api.create_repo.assert_called_with("mine", repo_type=None, private=True, exist_ok=True)
    assert len(sent) == uploads
    assert {"model.safetensors", "README.md", "tokenizer.json"} <= sent[-1]
    assert not [name for name in sent[-1] if "/" in name or "report" in name]


def test_the_saved_log_is_the_one_in_memory(grpo, tmp_path):
    trainer = grpo(logging_steps=0.5, eval_dataset=PROMPTS, eval_strategy="epoch", num_generations_eval=2)
    trainer.train()
    saved = json.loads((tmp_path / "run" / "trainer_state.json").read_text())
    assert (saved["logging_steps"], saved["log_history"]) == (2, trainer.state.log_history)
    assert [row["step"] for row in saved["log_history"] if "eval_reward" in row] == [3, 4]


def test_resuming_keeps_the_reference_of_an_unseeded_adapter_and_of_the_same_trainer(model_folder, tmp_path, grpo):
    def adapted(folder, seed, rank=2, callbacks=None):
        torch.manual_seed(seed)
        adapter = LoraConfig(r=rank, init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), adapter)
        args = GRPOConfig(str(tmp_path / folder), **PLAIN, max_completion_length=4, max_steps=np.int64(4), beta=0.1)
        return GRPOTrainer(model, odd, args, PROMPTS, callbacks=callbacks)

    expected = adapted("whole", seed=0).train().training_loss
    adapted("parts", seed=0, callbacks=[StopAt(2)]).train()
    with pytest.raises(InputError, match="another model or adapter"):
        adapted("parts", seed=0, rank=3).train(resume_from_checkpoint=True)
    assert adapted("parts", seed=1).train(resume_from_checkpoint=True).training_loss == expected

    trainer = grpo(beta=0.1, callbacks=[StopAt(2)])
    trainer.train()
    assert trainer.train(resume_from_checkpoint=True).training_loss == grpo(beta=0.1).train().training_loss


def test_export_takes_what_a_folder_was_last_given(sft, grpo, tmp_path):
    def exported(name):
        export(tmp_path / "run", tmp_path / name)
        return AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict()

    adapted = grpo(peft_config=LoraConfig(r=2))
    adapted.train()
    adapted.save_model()
    (tmp_path / "run" / "samples" / "shard-01.jsonl").touch()
    for steps, saves in ((2, True), (3, False)):
        trainer = sft(max_steps=steps)
        trainer.train()
        if saves:
            trainer.save_model()
        assert_close(exported(f"plain-{steps}"), trainer.model.state_dict())
    assert list(tmp_path.rglob("shard-01.jsonl"))


def test_an_adapter_never_points_to_the_wrong_base(sft, tmp_path):
    def adapt(model, folder):
        args = SFTConfig(str(tmp_path / folder), **PLAIN, max_steps=1)
        SFTTrainer(model, args, None, TEXTS, peft_config=LoraConfig(r=2)).train()

    first = sft()
    first.train()
    adapt(first.model, "second")
    with pytest.raises(InputError, match="base model was never saved"):
        export(tmp_path / "second", tmp_path / "plain")
    with pytest.raises(InputError, match="in the way"):
        adapt(str(tmp_path / "run" / "checkpoint-4"), "run")


def test_added_tokens_in_bf16_are_saved_unrounded_and_exported(model_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    model.resize_token_embeddings(320, mean_resizing=False)
    adapter = LoraConfig(r=2, modules_to_save=["embed_tokens", "lm_head"])
    args = SFTConfig(str(tmp_path / "run"), use_cpu=True, max_steps=1, learning_rate=1e-6, bf16=False)
    trainer = SFTTrainer(model, args, None, TEXTS, peft_config=adapter)
    trainer.train()
    trainer.evaluate(TEXTS)
    trainer.save_model()
    assert_close(
        *(load_file(tmp_path / "run" / n / "adapter_model.safetensors") for n in ("", "checkpoint-1")), atol=0, rtol=0
    )
    export(tmp_path / "run", tmp_path / "plain")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "plain").lm_head.out_features == 320


def test_the_best_model_is_found_after_resuming_into_another_folder(model_folder, tmp_path):
    def train(folder, resume=None):
        options = {"eval_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
        trainer = SFTTrainer(
            model_folder, SFTConfig(str(tmp_path / folder), **PLAIN, max_steps=3, **options), None, TEXTS, TEXTS
        )
        trainer.train(resume)
        return trainer.model.state_dict()

    assert_close(train("first"), train("second", tmp_path / "first" / "checkpoint-2"))


def test_an_evaluate_that_training_would_not_call_is_refused(model_folder, tmp_path):
    mine = type("Mine", (SFTTrainer,), {"evaluate": lambda self: {}})
    with pytest.raises(InputError, match="overrides evaluate"):
        mine(model_folder, SFTConfig(str(tmp_path), eval_strategy="epoch"), None, TEXTS, TEXTS).train()
