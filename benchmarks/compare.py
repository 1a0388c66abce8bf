"""Time grouptune and TRL on the same workloads, each in a fresh process. See docs/reference/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from limit import Machine
from workloads import HYBRID_MODEL, USUAL_WORKLOADS, WORKLOADS, save_hybrid_model

from grouptune.backends.choice import choose_backend, choose_device

# What grouptune sets for itself through mallopt.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**60),
    "GLIBC_TUNABLES": "glibc.malloc.mxfast=0",
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    answer_length: float
    peak_gb: float
    stages: dict[str, float]
    limits: list[float]  # of each step, as a share of its time

    def cells(self) -> str:
        return f"{self.seconds:.1f} | {self.answer_length:.0f} | {self.peak_gb:.1f}"

    def gain_over(self, other: "Timing") -> str:
        return f"{other.seconds / self.seconds:.1f}x faster, in {self.peak_gb / other.peak_gb:.0%} of the memory"


def measure(script: str, arguments: list[str], environment: dict[str, str], machine: Machine) -> Timing:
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
        median(result["step_times"][1:]),
        median(result["answer_lengths"][1:]),
        usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        {name: median(step[name] for step in stages) for name in (stages[0] if stages else ())},
        [
            machine.least_seconds(**work) / time
            for work, time in zip(result.get("work", ()), result["step_times"], strict=False)
        ][1:],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=USUAL_WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=4, help="including the first, which is not counted")
    parser.add_argument("--default-allocator", action="store_true", help="leave TRL's allocator as it is")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--int8", action="store_true", help="also time the workloads that have LoRA with int8 weights")
    options = parser.parse_args()
    if options.steps < 2 or set(options.workloads) - set(WORKLOADS):
        parser.error(f"give at least 2 steps, and workloads from {', '.join(WORKLOADS)}")

    if any(WORKLOADS[name].model == HYBRID_MODEL for name in options.workloads):
        save_hybrid_model()
    backend = choose_backend(choose_device(), options.dtype)
    dtype, machine = str(backend.dtype).removeprefix("torch."), Machine.measure(backend)
    print(f"{backend.name}, {os.cpu_count()} cores, {machine}, median of {options.steps - 1} steps\n")
    print("| Workload | Trainer | s per step | Answer length | Peak GB | |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in options.workloads:
        arguments = [name, f"--steps={options.steps}", f"--dtype={dtype}"]
        ours = measure("time_grouptune.py", arguments, TUNED_ALLOCATOR, machine)
        stages = ", ".join(f"{stage.removeprefix('time/')} {seconds:.1f}" for stage, seconds in ours.stages.items())
        print(
            f"| `{name}` | grouptune ({stages}) | {ours.cells()} | {median(ours.limits):.0%} of the limit |", flush=True
        )
        if other := WORKLOADS[name].same_work_as:
            arguments[0] = other
            own = measure("time_grouptune.py", arguments, TUNED_ALLOCATOR, machine)
            ratio = f"`{name}` takes {ours.seconds / own.seconds:.2f} times as long"
            print(f"| | grouptune, as `{other}` | {own.cells()} | {ratio} |", flush=True)
        theirs = measure("time_trl.py", arguments, {} if options.default_allocator else TUNED_ALLOCATOR, machine)
        print(f"| | TRL | {theirs.cells()} | {ours.gain_over(theirs)} |", flush=True)
        if options.int8 and WORKLOADS[name].has_lora:
            int8 = measure("time_grouptune.py", [*arguments, "--set=model.quantization=int8"], TUNED_ALLOCATOR, machine)
            print(f"| | grouptune with int8 | {int8.cells()} | {int8.gain_over(theirs)} |", flush=True)


if __name__ == "__main__":
    main()
