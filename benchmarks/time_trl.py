"""Train one workload with TRL, and print its timings as one line of JSON."""

import argparse
import json
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS, prompts, random_reward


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
    options = parser.parse_args()

    workload = WORKLOADS[options.workload]
    micro_batch = options.micro_batch or workload.trl_micro_batch
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            bf16=options.dtype == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            use_transformers_continuous_batching=options.continuous_batching,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.prompts_per_step * GROUP_SIZE // micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.max_tokens,
            loss_type="dapo",
            beta=workload.beta,
            learning_rate=LEARNING_RATE,
            max_steps=options.steps,
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_dict({"prompt": prompts(options.workload, options.steps)})
        trainer = GRPOTrainer(MODEL, random_reward, config, train_dataset=rows, callbacks=[stopwatch])
        trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history[: options.steps]]
    print(json.dumps({"step_times": stopwatch.step_times, "answer_lengths": lengths}))


if __name__ == "__main__":
    main()
