"""The demo's task with grouptune and with TRL: only the import differs. Plots both against the clock."""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "examples"))
TRAINERS = {"grouptune": "grouptune.trl", "TRL": "trl"}
STEPS, EVERY, PROMPTS, GROUP, ANSWER = 30, 5, 12, 8, 4


def run(module: str, micro_batch: int, steps: int) -> None:
    """Prints the seconds from here to the start and the end of step 1, and the curve."""
    launched = time.perf_counter()
    import torch
    from datasets import Dataset
    from demo import HELD_OUT_ROWS, PROMPT, TRAIN_ROWS, make_rows
    from transformers import AutoTokenizer, TrainerCallback
    from workloads import MODEL

    library, tokenizer = importlib.import_module(module), AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    rows = make_rows(HELD_OUT_ROWS + TRAIN_ROWS)
    for row in rows:
        chat = [message | {"content": message["content"].format(**row)} for message in PROMPT]
        row["prompt"] = tokenizer.apply_chat_template(chat, continue_final_message=True, tokenize=False)
    times, curve = {}, []

    def accuracy(completions: list[str], largest: list[str], **_: object) -> list[float]:
        return [float({*re.findall(r"\d+", text)} == {gold}) for text, gold in zip(completions, largest, strict=True)]

    class Clock(TrainerCallback):
        """It runs during the steps only. Both models are scored by the same stock `generate`."""

        seconds = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()
            times.setdefault("begins", self.start - launched)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.seconds += time.perf_counter() - self.start
            times.setdefault("ends", time.perf_counter() - launched)
            if state.global_step % EVERY == 0:
                curve.append((state.global_step, self.seconds, held_out(trainer.model)))

    def held_out(model: Any) -> float:
        inputs = tokenizer([row["prompt"] for row in rows[:HELD_OUT_ROWS]], padding=True, return_tensors="pt")
        with torch.autocast(model.device.type, torch.bfloat16, enabled=config.bf16):
            ids = model.generate(**inputs.to(model.device), max_new_tokens=ANSWER, do_sample=False, use_cache=True)
        texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return sum(accuracy(texts, [row["largest"] for row in rows[:HELD_OUT_ROWS]])) / HELD_OUT_ROWS

    with tempfile.TemporaryDirectory() as folder:
        config = library.GRPOConfig(
            folder,
            model_init_kwargs={"dtype": "float32"},
            bf16=torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported(),
            use_cpu=not torch.cuda.is_available(),
            activation_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
            num_generations=GROUP,
            max_completion_length=ANSWER,
            learning_rate=2e-5,
            max_steps=steps,
            shuffle_dataset=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        data = Dataset.from_list(rows[HELD_OUT_ROWS:])
        trainer = library.GRPOTrainer(MODEL, accuracy, config, data, callbacks=[Clock()])
        trainer.train()
        if curve:
            curve.insert(0, (0, 0.0, held_out(type(trainer.model).from_pretrained(MODEL, dtype=torch.float32))))
    print(json.dumps(times | {"curve": curve}))


def plot(results: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        _, seconds, shares = zip(*result["curve"], strict=True)
        label = f"{name}: {STEPS} steps in {seconds[-1] / 60:.1f} min"
        axes.plot([value / 60 for value in seconds], [100 * share for share in shares], "o-", label=label, markersize=4)
    axes.set(xlabel="Minutes of training", ylabel="Held-out accuracy, %", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TRAINERS)
    parser.add_argument("--micro-batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=STEPS, help="with --only")
    options = parser.parse_args()
    if options.only:
        return run(TRAINERS[options.only], options.micro_batch, options.steps)
    from compare import TUNED_ALLOCATOR

    results = {}
    for name in TRAINERS:
        command = [sys.executable, __file__, f"--only={name}", f"--micro-batch={options.micro_batch}"]
        output = subprocess.check_output(command, env=os.environ | TUNED_ALLOCATOR, text=True)
        results[name] = json.loads(output.splitlines()[-1])
        print(name, results[name], flush=True)
    plot(results, ROOT / "docs" / "images" / "race.png")


if __name__ == "__main__":
    main()
