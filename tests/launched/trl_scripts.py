"""Several TRL scripts in one launch. Arguments: the model, the output folder, options in JSON, and their names."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from peft import LoraConfig
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, TrainerCallback

from grouptune import InputError
from grouptune.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

ROWS = [{"prompt": letter, "completion": letter * (1 + number % 3)} for number, letter in enumerate("abcdefghijklmnop")]
WORKERS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


def spread(completion_ids, **_):
    return [sum(ids) % 11 for ids in completion_ids]


def config(kind, folder, **options):
    common = {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-2, "bf16": False, "save_steps": 1}
    if kind is GRPOConfig:
        common |= {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
    return kind(str(folder), per_device_train_batch_size=8 // WORKERS, **common | options)


class Watcher(TrainerCallback):
    """Notes whether the model is in shards, and does `action` after the first step."""

    def __init__(self, action=lambda: None):
        self.action, self.is_sharded = action, None

    def on_step_end(self, args, state, control, model, **_):
        self.is_sharded = any(isinstance(weight, DTensor) for weight in model.parameters())
        if state.global_step == 1:
            self.action()


def trained(trainer, action=lambda: None, **options):
    trainer.add_callback(watcher := Watcher(action))
    trainer.train(**options)
    if trainer.is_world_process_zero():  # which must not wait for the others
        trainer.save_model()
    with torch.no_grad():
        logits = trainer.model(torch.tensor([[5, 6, 7]])).logits[0, -1, :8].tolist()
    return {"is_sharded": watcher.is_sharded, "logits": logits, "checkpointing": trainer.args.gradient_checkpointing}


def grpo(model, folder, **options):
    return trained(GRPOTrainer(model, spread, config(GRPOConfig, folder, **options), ROWS))


def lora(model, folder, **options):
    adapter = LoraConfig(r=3, target_modules="all-linear")
    return trained(GRPOTrainer(model, spread, config(GRPOConfig, folder, **options), ROWS, peft_config=adapter))


def extras(model, folder, **options):
    """The options that only a script has, with a resume in between, and the accelerator."""
    options |= {"sync_ref_model": True, "ref_model_sync_steps": 1, "beta": 1.0, "repetition_penalty": 1.2}
    options |= {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 9.0, "top_entropy_quantile": 0.5}
    options |= {"num_iterations": 2, "lr_scheduler_type": "constant"}
    GRPOTrainer(model, spread, config(GRPOConfig, folder, max_steps=1, **options), ROWS).train()
    trainer = GRPOTrainer(model, spread, config(GRPOConfig, folder, **options), ROWS)
    outcome = trained(trainer, resume_from_checkpoint=True)
    trainer.accelerator.wait_for_everyone()
    assert trainer.accelerator.gather(torch.tensor([RANK])).tolist() == list(range(WORKERS))
    assert trainer.accelerator.is_main_process == (RANK == 0)
    losses = [trainer.evaluate(ROWS[:4])["eval_loss"]]
    trainer.end()
    return outcome | {"losses": losses}


def smoothed(model, folder, **options):
    def top_logit(prediction):
        return {"top": prediction.predictions.max()}

    args = config(SFTConfig, folder, label_smoothing_factor=0.1, eval_strategy="epoch", **options)
    trainer = SFTTrainer(model, args, train_dataset=ROWS, eval_dataset=ROWS, compute_metrics=top_logit)
    return trained(trainer) | {"losses": [trainer.evaluate()[name] for name in ("eval_loss", "eval_top")]}


def sft(model, folder, **options):
    """Evaluates before and after, and saves from a callback."""
    trainer = SFTTrainer(model, config(SFTConfig, folder, **options), train_dataset=ROWS, eval_dataset=ROWS)
    before = trainer.evaluate()["eval_loss"]
    outcome = trained(trainer, lambda: trainer.save_model(folder / "early"))
    return outcome | {"losses": [before, trainer.evaluate()["eval_loss"]]}


def loaded(model, folder, **options):
    """Only the first worker has the weights, as transformers 5.17 leaves them under accelerate's FSDP config."""
    network = AutoModelForCausalLM.from_pretrained(model)
    for tensor in (*network.parameters(), *network.buffers()) if RANK else ():
        tensor.data = torch.zeros_like(tensor)
    return trained(SFTTrainer(network, config(SFTConfig, folder, **options), train_dataset=ROWS))


def resumed(model, folder, **options):
    """As `grpo`, with a signal to one worker in between."""
    trainer = GRPOTrainer(model, spread, config(GRPOConfig, folder, **options), ROWS)
    trainer.add_callback(Watcher(lambda: RANK == WORKERS - 1 and os.kill(os.getpid(), signal.SIGTERM)))
    try:
        trainer.train()
    except KeyboardInterrupt:
        return trained(trainer, resume_from_checkpoint=True)


def unsaved(model, folder, **options):
    """Trains the same model as `loaded`, without checkpoints, and never saves."""
    SFTTrainer(model, config(SFTConfig, folder, save_strategy="no", **options), train_dataset=ROWS).train()


def eight_bit(model, folder, **options):
    try:
        SFTTrainer("no/model", config(SFTConfig, folder, optim="adamw_8bit", **options), train_dataset=ROWS)
    except InputError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    source, output, options, *names = sys.argv[1:]
    outcomes = {name: globals()[name](source, Path(output) / name, **json.loads(options)) for name in names}
    (Path(output) / f"{RANK}.json").write_text(json.dumps(outcomes))
