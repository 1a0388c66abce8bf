"""Train one workload with TRL, and print its timings as one line of JSON."""

import argparse
import json
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from workloads import GROUP_SIZE, LEARNING_RATE, SFT_LENGTH, VISION_MODEL, WORKLOADS, lengths, random_reward, rows


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.step_times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_times.append(time.perf_counter() - self._start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--continuous-batching", action="store_true")
    parser.add_argument("--padding-free", action="store_true")
    options = parser.parse_args()

    workload = WORKLOADS[options.workload]
    micro_batch = options.micro_batch or workload.trl_micro_batch
    stopwatch = Stopwatch()
    dataset = Dataset.from_list(rows(options.workload, options.steps))
    per_step = workload.prompts_per_step * (GROUP_SIZE if workload.max_tokens else 1)
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "model_init_kwargs": {"dtype": "float32"},
            "bf16": options.dtype == "bfloat16",
            "use_cpu": not torch.cuda.is_available(),
            "activation_checkpointing": False,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": per_step // micro_batch,
            "learning_rate": LEARNING_RATE,
            "max_steps": options.steps,
            "shuffle_dataset": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        if workload.max_tokens:
            config = GRPOConfig(
                **common,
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
                workload.model, random_reward, config, dataset, processing_class=processor, callbacks=[stopwatch]
            )
        else:
            config = SFTConfig(
                **common, max_length=SFT_LENGTH, train_sampling_strategy="sequential", padding_free=options.padding_free
            )
            trainer = SFTTrainer(workload.model, config, train_dataset=dataset, callbacks=[stopwatch])
        trainer.train()
    history = trainer.state.log_history[: options.steps]
    print(json.dumps({"step_times": stopwatch.step_times, "answer_lengths": lengths(history, workload)}))


if __name__ == "__main__":
    main()
