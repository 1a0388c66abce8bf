"""A script's own optimizer and scheduler, with the installed TRL as the oracle."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from torch.optim import SGD, AdamW, lr_scheduler
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import grouptune.trl
from grouptune import InputError
from tests.trl.test_trl_scripts import StopAt, column, odd
from tests.trl.test_trl_utilities import ROWS

OPTIONS = {"use_cpu": True, "bf16": False, "max_steps": 5, "logging_steps": 1, "learning_rate": 3e-3}
TEXTS = Dataset.from_list([{"text": "one two three"}] * 8)


def stepped(model):
    optimizer = SGD(model.parameters(), 0.3, momentum=0.9)
    return {"optimizers": (optimizer, lr_scheduler.StepLR(optimizer, 2, 0.5))}


def two_rates(model):
    head, *rest = reversed(list(model.parameters()))
    return {"optimizers": (AdamW([{"params": [head], "lr": 0.02}, {"params": rest}], 1e-3, eps=1e-3), None)}


def one_cycle(model):
    optimizer = AdamW(model.parameters(), eps=1e-3)
    return {"optimizers": (optimizer, lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=6, pct_start=0.5))}


def plateau(model):
    optimizer = SGD(model.parameters(), 0.3)
    # The held-out loss falls, which this scheduler takes for no progress.
    return {"optimizers": (optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1))}


def by_class(model):
    return {"optimizer_cls_and_kwargs": (SGD, {"lr": 0.2, "momentum": 0.5})}


def sft(module, model_folder, folder, given, callbacks=None, **options):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    args = module.SFTConfig(str(folder), **OPTIONS | options)
    return module.SFTTrainer(model, args, None, TEXTS, TEXTS, callbacks=callbacks, **given(model))


@pytest.mark.parametrize("given", [stepped, two_rates, one_cycle, plateau, by_class])
def test_losses_and_rates_follow_trl_through_a_resume(given, model_folder, tmp_path):
    options = {"weight_decay": 0.1}
    if given is plateau:
        options |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    sft(grouptune.trl, model_folder, tmp_path / "ours", given, [StopAt(3)], **options).train()
    ours = sft(grouptune.trl, model_folder, tmp_path / "ours", given, **options)
    theirs = sft(trl, model_folder, tmp_path / "theirs", given, **options)
    ours.train(resume_from_checkpoint=True)
    theirs.train()
    assert column(ours, "learning_rate") == pytest.approx(column(theirs, "learning_rate"))
    assert column(ours, "loss") == pytest.approx(column(theirs, "loss"), abs=1e-4)
    assert len(set(column(ours, "learning_rate"))) > 1
    assert column(ours, "loss")[-1] < column(ours, "loss")[0] - 0.05


def test_a_scheduler_alone_sets_the_rate_of_the_configs_optimizer(model_folder, tmp_path):
    def alone(model):
        return {"optimizers": (None, lr_scheduler.StepLR(SGD([torch.zeros(1)], 0.01), 2, 0.5))}

    def both(model):
        optimizer = AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0)
        return {"optimizers": (optimizer, lr_scheduler.StepLR(optimizer, 2, 0.5))}

    ours = sft(grouptune.trl, model_folder, tmp_path / "ours", alone, adam_epsilon=1e-3)
    theirs = sft(trl, model_folder, tmp_path / "theirs", both)
    ours.train()
    theirs.train()
    assert column(ours, "learning_rate") == [0.01, 0.01, 0.005, 0.005, 0.0025]
    assert column(ours, "loss") == pytest.approx(column(theirs, "loss"), abs=1e-4)


def test_in_bf16_the_same_trainer_resumes_exactly_from_an_earlier_checkpoint(model_folder, tmp_path):
    trainer = sft(grouptune.trl, model_folder, tmp_path, stepped, bf16=True, save_steps=2)
    optimizer = trainer.optimizer
    trainer.train()
    losses = column(trainer, "loss")
    trainer.train(tmp_path / "checkpoint-2")
    assert column(trainer, "loss") == losses
    assert losses[-1] < losses[0] - 0.05
    assert trainer.optimizer is optimizer
    assert set(optimizer.param_groups[0]["params"]) == set(trainer.model.parameters())
    assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "Distillation", "DPO", "KTO", "Reward"])
def test_every_trainer_steps_the_given_optimizer(kind, model_folder, tmp_path):
    loader, head = (AutoModelForSequenceClassification, 1) if kind == "Reward" else (AutoModelForCausalLM, 2)
    model, samples = loader.from_pretrained(model_folder, num_labels=head), kind in ("GRPO", "RLOO", "Distillation")
    options = {"max_steps": 3, "per_device_train_batch_size": 4, "save_strategy": "no"}
    options |= {"max_completion_length": 3} if samples else {}
    options |= {"num_generations": 2} if kind == "GRPO" else {}
    args = getattr(grouptune.trl, f"{kind}Config")(str(tmp_path), **OPTIONS | options)
    second = [model_folder] if kind == "Distillation" else [odd] if samples else []
    make = getattr(grouptune.trl, f"{kind}Trainer")
    trainer = make(model, *second, args=args, train_dataset=ROWS[kind.lower()], **(given := stepped(model)))
    trainer.train()
    assert column(trainer, "learning_rate") == [0.3, 0.3, 0.15]
    assert len(given["optimizers"][0].state) == len(list(model.parameters()))


def test_an_optimizer_from_before_the_adapter_is_refused_and_can_be_replaced(model_folder, tmp_path):
    trainer = sft(grouptune.trl, model_folder, tmp_path, lambda m: two_rates(m) | {"peft_config": LoraConfig(r=2)})
    with pytest.raises(InputError, match="Make it after any adapter"):
        trainer.train()
    trainer.optimizer = SGD([each for each in trainer.model.parameters() if each.requires_grad], 0.5)
    trainer.train()
    assert column(trainer, "learning_rate") == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1])


@pytest.mark.parametrize(
    ("given", "message"), [(lambda model: stepped(model) | by_class(model), "not in both"), (plateau, "eval_strategy")]
)
def test_what_cannot_work_is_refused(given, message, model_folder, tmp_path):
    with pytest.raises(InputError, match=message):
        sft(grouptune.trl, model_folder, tmp_path, given).train()
