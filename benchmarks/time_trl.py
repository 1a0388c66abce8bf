"""Train one workload with TRL, and print its timings as one line of JSON."""

import argparse
import json
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    SFTConfig,
    SFTTrainer,
)
from workloads import (
    AGENT_TURNS,
    GROUP_SIZE,
    LEARNING_RATE,
    LORA_RANK,
    TEACHER,
    VISION_MODEL,
    WORKLOADS,
    Agent,
    lengths,
    random_reward,
    rows,
)


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.step_times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_times.append(time.perf_counter() - self._start)


@torch.no_grad()
def play(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
    """A `rollout_func` that calls the stock `generate` on the whole history at each turn."""
    tokenizer, model = trainer.processing_class, trainer.model
    openings = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in prompts]
    later, chosen = [[] for _ in prompts], [[] for _ in prompts]
    for turn in range(AGENT_TURNS):
        histories = [opening + tokens for opening, tokens in zip(openings, later, strict=True)]
        inputs = tokenizer.pad({"input_ids": histories}, padding_side="left", return_tensors="pt").to(model.device)
        with trainer.accelerator.autocast():
            outputs = model.generate(**inputs, generation_config=trainer.generation_config)
        for tokens, mask, row in zip(later, chosen, outputs[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            has_ended = tokenizer.eos_token_id in row
            action = row[: row.index(tokenizer.eos_token_id) + 1] if has_ended else row
            joint = f"\n<|im_start|>user\n{Agent().step('')[0]}<|im_end|>\n<|im_start|>assistant\n"
            seen = tokenizer.encode(joint if has_ended else f"<|im_end|>{joint}") if turn < AGENT_TURNS - 1 else []
            tokens += action + seen
            mask += [1] * len(action) + [0] * len(seen)
    return {"prompt_ids": openings, "completion_ids": later, "logprobs": None, "env_mask": chosen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--continuous-batching", action="store_true")
    parser.add_argument("--padding-free", action=argparse.BooleanOptionalAction, default=True, help="for SFT")
    options = parser.parse_args()

    workload = WORKLOADS[options.workload]
    micro_batch = options.micro_batch or workload.trl_micro_batch
    stopwatch = Stopwatch()
    # TRL's distillation samples once for each row, so a group is a row that is repeated.
    copies = GROUP_SIZE if workload.method == "distill" else 1
    dataset = Dataset.from_list([row for row in rows(options.workload, options.steps) for _ in range(copies)])
    per_step = workload.prompts_per_step * (GROUP_SIZE if workload.max_tokens else 1)
    lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear") if workload.has_lora else None
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "model_init_kwargs": {"dtype": options.dtype if workload.has_lora else "float32"},
            "bf16": options.dtype == "bfloat16",
            "use_cpu": not torch.cuda.is_available(),
            "activation_checkpointing": False,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": per_step // micro_batch,
            "learning_rate": LEARNING_RATE,
            "max_steps": options.steps,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        if workload.method == "dpo":
            config = DPOConfig(**common, beta=workload.beta, train_sampling_strategy="sequential")
            trainer = DPOTrainer(workload.model, args=config, train_dataset=dataset, callbacks=[stopwatch])
        elif workload.method == "distill":
            config = DistillationConfig(
                **common,
                shuffle_dataset=False,
                max_completion_length=workload.max_tokens,
                teacher_model_init_kwargs={"dtype": options.dtype},
            )
            trainer = DistillationTrainer(workload.model, TEACHER, config, dataset, callbacks=[stopwatch])
        elif workload.method == "grpo":
            config = GRPOConfig(
                **common,
                shuffle_dataset=False,
                use_transformers_continuous_batching=options.continuous_batching,
                num_generations=GROUP_SIZE,
                max_completion_length=workload.max_tokens,
                loss_type="dapo",
                beta=workload.beta,
            )
            processor = None
            if workload.model == VISION_MODEL:
                processor = AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False, padding_side="left")
            trainer = GRPOTrainer(
                workload.model,
                random_reward,
                config,
                dataset,
                processing_class=processor,
                callbacks=[stopwatch],
                peft_config=lora,
                rollout_func=play if options.workload == "agent" else None,
            )
        else:
            config = SFTConfig(
                **common,
                max_length=workload.max_length,
                train_sampling_strategy="sequential",
                padding_free=options.padding_free,
            )
            trainer = SFTTrainer(workload.model, config, train_dataset=dataset, callbacks=[stopwatch], peft_config=lora)
        trainer.train()
    history = trainer.state.log_history[: options.steps]
    print(json.dumps({"step_times": stopwatch.step_times, "answer_lengths": lengths(history, workload)}))


if __name__ == "__main__":
    main()
