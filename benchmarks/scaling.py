"""Time and memory of a tiny model: over a long run, and with ten times the rows, the group or the answer."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import tiny

import grouptune

BASE = {"rows": 10_000, "group": 16, "answer": 50}
LONG_RUN = 2000


def run(folder: Path, rows: int, group: int, answer: int, steps: int = 10) -> tuple[float, float, float, list[float]]:
    """Seconds to the first step and for each, the peak MB above the imports', and the MB at each step."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    train, process, memory = grouptune.train, psutil.Process(), []

    def reward(completion_ids: list[list[int]], **_: object) -> list[int]:
        memory.append(process.memory_info().rss / 1e6)
        return [sum(ids) % 11 for ids in completion_ids]

    with (file := Path(tempfile.mkdtemp(dir=folder)) / "rows.jsonl").open("w") as lines:
        lines.writelines(json.dumps({"prompt": f"This is row number {number:07d}."}) + "\n" for number in range(rows))
    recipe = {
        "output_dir": file.with_name("run"),
        "model": {"name": folder / "model", "dtype": "float32"},
        "data": {"train": file},
        "sampling": {"group_size": group, "max_tokens": answer},
        "rewards": [{"use": reward}],
        "objective": {"beta": 0.04},
        "run": {"steps": steps, "prompts_per_step": 2},
    }
    idle, start = process.memory_info().rss, time.perf_counter()
    summary = train(recipe).log_history[-1]
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    runtime = summary["train_runtime"]
    return time.perf_counter() - start - runtime, runtime / steps, (peak - idle) / 1e6, memory


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        folder, tokenizer = Path(name), tiny.make_tokenizer(None)
        tokenizer.eos_token = None  # so that every answer reaches the cap
        tiny.save_model(folder / "model", tokenizer=tokenizer, eos_token_id=None)
        print("| Rows | Group | Answer | Start, s | Step, s | Peak, MB |\n| --- | --- | --- | --- | --- | --- |")
        for sizes in (BASE, *(BASE | {key: 10 * size} for key, size in BASE.items())):
            start, step, peak, _ = pool.apply(run, (folder,), sizes)
            print(
                f"| {' | '.join(f'{n:,}' for n in sizes.values())} | {start:.1f} | {step:.2f} | {peak:.0f} |",
                flush=True,
            )
        memory = pool.apply(run, (folder, 1000, 4, 8, LONG_RUN))[-1]
        print(", ".join(f"step {step:,}: {memory[step - 1]:.0f} MB" for step in (100, 500, 1000, 1500, LONG_RUN)))


if __name__ == "__main__":
    main()
