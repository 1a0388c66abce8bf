"""Train every stage of the detection example. Run it again to go on after an interruption."""

from importlib.resources import files
from pathlib import Path

from position_code import save_with_position_code

import grouptune

ROOT = Path(__file__).resolve().parent.parent
RUNS, RECIPES = ROOT / "runs", ROOT / "examples"
SHAPES = files("grouptune.recipe") / "starters" / "shapes" / "shapes-sft.toml"


def main() -> None:
    start = grouptune.train(str(SHAPES), "images.grid=8", "data.hold_out=16", f"output_dir={RUNS / 'detection-start'}")
    save_with_position_code(start.model_dir, RUNS / "detection-coded")
    for stage in ("detection-shapes", "detection-sft", "detection"):
        grouptune.train(RECIPES / f"{stage}.toml")


if __name__ == "__main__":
    main()
