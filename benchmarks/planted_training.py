"""One tiny training of doctor_planted.py, under grouptune or TRL. Its log and score are kept, so it runs only once."""

import contextlib
import hashlib
import io
import json
import random
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import planted_task
import trl
from datasets import Dataset
from planted_task import Task, answer
from transformers import LlamaForCausalLM

import grouptune

SFT_NOISE = 0.25  # the share of random labels, without which memorising would cost nothing


@dataclass(frozen=True)
class Trial:
    trainer: Literal["grouptune", "trl"]
    method: Literal["grpo", "sft", "dpo"]
    task: Task
    seed: int
    rate: float
    steps: int
    schedule: str
    log_every: int
    evaluates: bool = True
    rows: int = 320
    prompts: int = 8
    group: int = 4
    cap: int = 8
    beta: float = 0.0
    format_weight: float = 1.0
    effort_weight: float = 0.0
    temperature: float = 1.0
    broken_reward: str = ""  # the name of a function that takes the place of the task's reward
    has_masked_answers: bool = False
    has_shuffled_labels: bool = False
    has_wrong_reference: bool = False

    @property
    def eval_every(self) -> int:
        return max(1, self.steps // (3 if self.method == "grpo" else 6))


def trained(trial: Trial, cache: Path) -> tuple[Path, float]:
    """The folder of the trial's log, and the score of its model. The score owes nothing to the log."""
    digest = hashlib.sha256(json.dumps(asdict(trial), sort_keys=True).encode()).hexdigest()[:12]
    folder = cache / f"{trial.trainer}-{trial.method}-{digest}"
    if not (folder / "trial.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        start, began = trial.task.starting_model(cache), time.process_time()
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            train = _with_grouptune if trial.trainer == "grouptune" else _with_trl
            with contextlib.redirect_stderr(io.StringIO()):
                model = train(trial, start, Path(scratch, "run"))
            for log in Path(scratch, "run").glob("*.json*"):
                shutil.copy(log, folder)
        score = _score(trial, model)
        record = {**asdict(trial), "score": score, "seconds": time.process_time() - began}
        (folder / "trial.json").write_text(json.dumps(record))
    return folder, json.loads((folder / "trial.json").read_text())["score"]


def _score(trial: Trial, model: LlamaForCausalLM) -> float:
    if trial.method == "sft":
        return trial.task.likelihood(model, SFT_NOISE)
    return trial.task.sampled_accuracy(model, needs_form=trial.method == "grpo")  # pairs differ only in the label


def _rows(trial: Trial, count: int, purpose: str) -> list[dict[str, str]]:
    rows = trial.task.rows(count, f"{purpose} {trial.seed}", SFT_NOISE if trial.method == "sft" else 0)
    rng, labels = random.Random(trial.seed), [row["label"] for row in rows]
    if trial.has_shuffled_labels:
        rng.shuffle(labels)

    def columns(label: str) -> dict[str, str]:
        if trial.method == "dpo":
            return {"chosen": answer(label), "rejected": answer(rng.choice(sorted(set(labels) - {label})))}
        return {"completion": answer(label)} if trial.method == "sft" else {"label": label}

    return [{"prompt": row["prompt"], **columns(label)} for row, label in zip(rows, labels, strict=True)]


def _wrong_reference(run: Path) -> str:
    """A model from before the teaching that made the starting model."""
    folder = run.with_name("reference")
    planted_task.untaught_model().save_pretrained(folder)
    planted_task.tokenizer().save_pretrained(folder)
    return str(folder)


def _with_grouptune(trial: Trial, start: Path, run: Path) -> LlamaForCausalLM:
    recipe = {
        "method": trial.method,
        "output_dir": run,
        "seed": trial.seed,
        "model": {"name": start, "dtype": "float32", "device": "cpu"},
        "data": {"train": _rows(trial, trial.rows, "training")},
        "optimizer": {"learning_rate": trial.rate, "schedule": trial.schedule},
        "run": {"steps": trial.steps, "prompts_per_step": trial.prompts, "log_every": trial.log_every},
    }
    recipe["run"]["save_every"] = trial.steps
    if trial.evaluates:
        recipe["data"]["eval"] = _rows(trial, 64, "evaluation")
        recipe["run"]["eval_every"] = trial.eval_every
    if trial.method == "grpo":
        recipe["sampling"] = {"group_size": trial.group, "max_tokens": trial.cap, "temperature": trial.temperature}
        recipe["objective"] = {"beta": trial.beta}
        recipe["rewards"] = [
            {"use": getattr(planted_task, trial.broken_reward, "label")},
            {"use": "format", "tags": ["answer"], "weight": trial.format_weight},
            *[{"use": planted_task.effort, "weight": trial.effort_weight}] * bool(trial.effort_weight),
        ]
    if trial.method == "dpo":
        reference = _wrong_reference(run) if trial.has_wrong_reference else None
        recipe["preference"] = {"beta": trial.beta, "reference": reference}
    return LlamaForCausalLM.from_pretrained(grouptune.train(recipe).model_dir)


def _masked(collate, rows):
    """What a collator does that looks for another chat template's mark of the answer."""
    batch = collate(rows)
    batch["labels"][:] = -100
    return batch


def _with_trl(trial: Trial, start: Path, run: Path) -> LlamaForCausalLM:
    batch = trial.prompts * (trial.group if trial.method == "grpo" else 1)
    options = {
        "output_dir": str(run),
        "seed": trial.seed,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "disable_tqdm": True,
        "learning_rate": trial.rate,
        "lr_scheduler_type": trial.schedule,
        "max_steps": trial.steps,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 128,
        "logging_steps": trial.log_every,
        "logging_first_step": True,
        "eval_strategy": "steps" if trial.evaluates else "no",
        "eval_on_start": trial.evaluates,
        "eval_steps": trial.eval_every,
        "save_strategy": "no",
    }
    parts = {
        "model": str(start),
        "processing_class": planted_task.tokenizer(),
        "train_dataset": Dataset.from_list(_rows(trial, trial.rows, "training")),
        "eval_dataset": Dataset.from_list(_rows(trial, 64, "evaluation")) if trial.evaluates else None,
    }
    if trial.method == "grpo":
        rewards = {
            getattr(planted_task, trial.broken_reward or "accuracy"): 1.0,
            planted_task.format_reward: trial.format_weight,
            **({planted_task.effort: trial.effort_weight} if trial.effort_weight else {}),
        }
        options |= {"num_generations": trial.group, "num_generations_eval": 1, "max_completion_length": trial.cap}
        options["temperature"] = trial.temperature
        config = trl.GRPOConfig(**options, beta=trial.beta, reward_weights=list(rewards.values()))
        trainer = trl.GRPOTrainer(**parts, reward_funcs=list(rewards), args=config)
    elif trial.method == "dpo":
        trainer = trl.DPOTrainer(**parts, args=trl.DPOConfig(**options, beta=trial.beta))
    else:
        trainer = trl.SFTTrainer(**parts, args=trl.SFTConfig(**options))
    if trial.has_masked_answers:
        trainer.data_collator = partial(_masked, trainer.data_collator)
    if trial.has_wrong_reference:
        trainer.ref_model.load_state_dict(LlamaForCausalLM.from_pretrained(_wrong_reference(run)).state_dict())
    trainer.train()
    trainer.save_state()
    return trainer.model
