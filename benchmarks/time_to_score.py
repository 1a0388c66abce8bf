"""Times how long the shipped recipes take to reach a held-out score. docs/reference/benchmarks.md has the method.

Other arguments are overrides for every recipe, such as sampling.even_draws=false. To time another version of
grouptune, put its source on PYTHONPATH. With the same --folder, both versions begin from the same warm starts.
"""

import argparse
import contextlib
import itertools
import json
import math
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STARTERS = ROOT / "src" / "grouptune" / "recipe" / "starters"
sys.path.append(str(ROOT / "examples"))


@dataclass(frozen=True)
class Race:
    target: float  # about four fifths of the way from the starting score to the final one
    eval_every: int
    has_warm_start: bool = False  # which is trained once for all seeds, and not timed


RACES = {
    "demo": Race(0.85, 5),
    "arithmetic": Race(0.63, 8),
    "consulting": Race(0.64, 10, has_warm_start=True),
    "word-problems": Race(0.90, 9, has_warm_start=True),  # accuracy, plus 0.2 for the format
}


def curve(log: list[dict[str, float]]) -> list[tuple[float, float]]:
    """Return the seconds of training before each evaluation, with its score."""
    seconds = itertools.accumulate(row.get("step_time", 0.0) for row in log)
    return [(spent, row["eval_reward"]) for spent, row in zip(seconds, log, strict=True) if "eval_reward" in row]


def seconds_to(target: float, points: list[tuple[float, float]]) -> float:
    """Return when the line through the points first reaches the target, or infinity if it never does."""
    for (start, before), (end, after) in itertools.pairwise(points[:1] + points):
        if after >= target:
            return end if before >= target else start + (end - start) * (target - before) / (after - before)
    return math.inf


def run(name: str, seeds: list[int], overrides: list[str], folder: Path) -> float:
    """Train one task with each seed, print the results, and return the median of their seconds."""
    from demo import make_recipe

    import grouptune

    race, times, finals = RACES[name], [], []
    if name != "demo":
        shutil.copytree(STARTERS / name, folder, dirs_exist_ok=True)
    if race.has_warm_start:
        if not (weights := folder / "runs" / f"{name}-sft" / "final").exists():
            grouptune.train(folder / f"{name}-sft.toml")
        overrides = [f"model.name={weights}", *overrides]
    for seed in seeds:
        with tempfile.TemporaryDirectory(dir=folder) as run:
            recipe = make_recipe(run) if name == "demo" else folder / f"{name}.toml"
            own = [f"seed={seed}", f"output_dir={run}", f"run.eval_every={race.eval_every}", "run.save_every=10000"]
            with contextlib.redirect_stdout(sys.stderr):
                points = curve(grouptune.train(recipe, *own, *overrides).log_history)
        times.append(seconds_to(race.target, points))
        finals.append(points[-1][1])
        print(f"{name}, seed {seed}: {json.dumps([[round(value, 3) for value in point] for point in points])}")
    seconds, final = statistics.median(times), statistics.median(finals)
    print(f"{name}: {seconds:.1f} s to {race.target}, and it ends at {final:.3f}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RACES, action="append")
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, help="keep the warm starts here, for the next race")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        medians = [run(name, options.seeds, options.overrides, folder) for name in options.only or RACES]
    print(f"Geometric mean: {math.prod(medians) ** (1 / len(medians)):.1f} s")


if __name__ == "__main__":
    main()
