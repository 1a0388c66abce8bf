"""Model folders: the final one, and checkpoints, which also hold all that a resumed run needs."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import GenerationConfig

from grouptune.data.codec import Codec
from grouptune.model.policy import Policy
from grouptune.model.weights import MasterWeights
from grouptune.runlog.files import to_json

log = logging.getLogger(__name__)

ENGINE_FILE = "engine.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    token_budget: int


def save_model(folder: Path, policy: Policy, weights: MasterWeights, codec: Codec) -> None:
    model = policy.model
    own_config = model.generation_config
    # Many published configs fail the validation that saving does, and only their stop ids were used.
    model.generation_config = GenerationConfig(
        bos_token_id=own_config.bos_token_id,
        pad_token_id=codec.tokenizer.pad_token_id,
        eos_token_id=sorted(codec.stop_ids) or None,
    )
    try:
        model.save_pretrained(folder, state_dict=weights.state_dict())
    finally:
        model.generation_config = own_config
    model.config.dtype = torch.float32  # saving noted the compute dtype, and loading would round to it
    model.config.save_pretrained(folder)
    codec.tokenizer.save_pretrained(folder)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def seal(folder: Path, token_budget: int) -> None:
    """Record the engine's own state and the size of each file, by which damage is known later."""
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    (folder / ENGINE_FILE).write_text(to_json({"token_budget": token_budget, "files": sizes}, indent=1))


def latest_checkpoint(run: Path) -> Checkpoint | None:
    for step in reversed(_steps(run)):
        path = checkpoint_path(run, step)
        try:
            engine = json.loads((path / ENGINE_FILE).read_text())
            wrong = [name for name, size in engine["files"].items() if (path / name).stat().st_size != size]
            if not wrong:
                return Checkpoint(path, step, engine["token_budget"])
            problem = f"{wrong[0]} has the wrong size"
        except FileNotFoundError as error:
            problem = f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError):
            problem = f"{ENGINE_FILE} cannot be read"
        log.warning(f"{path} is damaged ({problem}), so it is passed over.")
    return None


def prune(run: Path, newest: int, keep: int) -> None:
    for step in [step for step in _steps(run) if step <= newest][:-keep]:
        shutil.rmtree(checkpoint_path(run, step))


def _steps(run: Path) -> list[int]:
    numbers = (path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*"))
    return sorted(int(number) for number in numbers if number.isdigit())
