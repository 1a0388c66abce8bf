"""Time grouptune and TRL on the same workloads, each in a fresh process. docs/benchmarks.md has the method."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from workloads import WORKLOADS

from grouptune.model.hardware import choose_device, choose_dtype

# What grouptune sets for itself through mallopt.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**60)}


@dataclass(frozen=True)
class Timing:
    seconds: float
    answer_length: float
    peak_gb: float
    stages: dict[str, float]

    def cells(self) -> str:
        return f"{self.seconds:.1f} | {self.answer_length:.0f} | {self.peak_gb:.1f}"


def measure(script: str, arguments: list[str], environment: dict[str, str]) -> Timing:
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    result = json.loads(output.splitlines()[-1])
    stages = result.get("stages", [])[1:]  # the first step warms up
    return Timing(
        fmean(result["step_times"][1:]),
        fmean(result["answer_lengths"][1:]),
        usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        {name: fmean(step[name] for step in stages) for name in (stages[0] if stages else ())},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="including the first, which is not counted")
    options = parser.parse_args()
    if options.steps < 2 or set(options.workloads) - set(WORKLOADS):
        parser.error(f"give at least 2 steps, and workloads from {', '.join(WORKLOADS)}")

    device = choose_device()
    dtype = str(choose_dtype("auto", device)).removeprefix("torch.")
    print(f"{device.type}, {dtype}, {os.cpu_count()} cores, mean of {options.steps - 1} steps\n")
    print("| Workload | Trainer | s per step | Answer length | Peak GB | grouptune is faster by |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in options.workloads:
        arguments = [name, f"--steps={options.steps}", f"--dtype={dtype}"]
        ours = measure("time_grouptune.py", arguments, TUNED_ALLOCATOR)
        stages = ", ".join(f"{stage.removeprefix('time/')} {seconds:.1f}" for stage, seconds in ours.stages.items())
        print(f"| `{name}` | grouptune ({stages}) | {ours.cells()} | |", flush=True)
        for label, environment in (("TRL, same allocator settings", TUNED_ALLOCATOR), ("TRL, default allocator", {})):
            theirs = measure("time_trl.py", arguments, environment)
            print(f"| | {label} | {theirs.cells()} | {theirs.seconds / ours.seconds:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
