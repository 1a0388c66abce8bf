"""Model folders: the final one, and checkpoints, which also hold all that a resumed run needs."""

import fnmatch
import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import GenerationConfig

from grouptune.data.codec import Codec
from grouptune.errors import InputError
from grouptune.model.policy import Policy
from grouptune.model.weights import MasterWeights
from grouptune.runlog.files import to_json
from grouptune.runlog.state import STATE_FILE, TrainerState

log = logging.getLogger(__name__)

ENGINE_FILE = "engine.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    token_budget: int
    start_digest: str  # of the weights that the run began with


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


def seal(folder: Path, token_budget: int, start_digest: str) -> None:
    """Record the engine's own state and the size of each file, by which damage is known later."""
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    engine = {"token_budget": token_budget, "start_digest": start_digest, "files": sizes}
    (folder / ENGINE_FILE).write_text(to_json(engine, indent=1))


def open_sealed(folder: Path, watched: str = "*") -> Checkpoint | None:
    """None, with a warning, if one of the files that match `watched` is damaged."""
    try:
        engine = json.loads((folder / ENGINE_FILE).read_text())
        sizes = engine["files"]
        if not (
            wrong := [name for name in fnmatch.filter(sizes, watched) if (folder / name).stat().st_size != sizes[name]]
        ):
            step = TrainerState.read(folder).global_step
            return Checkpoint(folder, step, engine["token_budget"], engine["start_digest"])
        problem = f"{wrong[0]} has the wrong size"
    except FileNotFoundError as error:
        problem = f"{Path(error.filename).name} is missing"
    except InputError:
        problem = f"{STATE_FILE} cannot be read"
    except (ValueError, KeyError):
        problem = f"{ENGINE_FILE} cannot be read"
    log.warning(f"{folder} is damaged ({problem}), so it is passed over.")
    return None


def final_model(folder: Path) -> Checkpoint | None:
    """Users may edit its config files, so only the weights are checked."""
    return open_sealed(folder, "*.safetensors") if folder.is_dir() else None


def latest_checkpoint(run: Path) -> Checkpoint | None:
    return next(filter(None, (open_sealed(checkpoint_path(run, step)) for step in reversed(_steps(run)))), None)


def keep_added_files(old: Path, new: Path) -> None:
    """Carry what the user put beside a model, such as its card, over to the model that replaces it."""
    for path in old.glob("*"):
        if not (new / path.name).exists() and not path.match("model*.safetensors*"):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, new / path.name)


def prune(run: Path, newest: int, keep: int) -> None:
    for step in [step for step in _steps(run) if step <= newest][:-keep]:
        shutil.rmtree(checkpoint_path(run, step))


def _steps(run: Path) -> list[int]:
    numbers = (path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*"))
    return sorted(int(number) for number in numbers if number.isdigit())
