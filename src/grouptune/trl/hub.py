"""Uploads to the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData
from transformers import TrainerCallback, TrainerState

from grouptune.runs.checkpoints import ENGINE_FILE, OPTIMIZER_FILE, PROGRESS_FILE, REFERENCE_FILE, checkpoint_path
from grouptune.training.reporter import REPORT_FILE
from grouptune.trl.configs import Config

LOCAL_ONLY = ["_*", ".lock", "checkpoint-*", "samples/*", REPORT_FILE]
# A sharded run writes its tensors in numbered parts, with an index.
FOR_RESUMING = [PROGRESS_FILE, ENGINE_FILE, *(f"{Path(name).stem}*" for name in (OPTIMIZER_FILE, REFERENCE_FILE))]


class Hub(TrainerCallback):
    """Uploads folders to the Hub. As a callback, it uploads checkpoints according to `hub_strategy`."""

    def __init__(self, args: Config) -> None:
        self._args = args

    def repository(self, token: str | None = None, private: bool | None = None) -> tuple[HfApi, str]:
        args = self._args
        api = HfApi(token=token or args.hub_token)
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        return api, api.create_repo(
            name, private=args.hub_private_repo if private is None else private, exist_ok=True
        ).repo_id

    def upload(self, folder: Path, token: str | None = None, private: bool | None = None, **options: Any) -> Any:
        api, repository = self.repository(token, private)
        with_answers = ["*.tfevents.*"] if getattr(self._args, "log_completions", False) else []
        defaults = {"revision": self._args.hub_revision, "ignore_patterns": LOCAL_ONLY + with_answers}
        return api.upload_folder(repo_id=repository, folder_path=folder, **defaults | options)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.repository()  # a bad token should show now, and not after the training

    def on_save(self, args: Config, state: TrainerState, *_: Any, **__: Any) -> None:
        folder = checkpoint_path(Path(args.output_dir), state.global_step)
        message = f"Training in progress, step {state.global_step}"
        if args.hub_strategy != "end":
            self.upload(folder, commit_message=message, ignore_patterns=FOR_RESUMING)
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            name = "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name
            self.upload(folder, commit_message=f"{message}, checkpoint", path_in_repo=name)


def write_model_card(
    folder: Path, name: str, base: str, method: str, dataset: str | None, tags: str | list[str] | None
) -> None:
    """Write a model card to README.md, unless there is one already, which the user may have written."""
    if (folder / "README.md").exists():
        return
    on_hub = bool(base) and not Path(base).exists()
    data = ModelCardData(
        library_name="transformers",
        base_model=base if on_hub else None,
        datasets=dataset,
        tags=["grouptune", method, *([tags] if isinstance(tags, str) else tags or [])],
    )
    start = f"`{base}`, trained" if on_hub else "Trained"
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n# {name}\n\n{start} with {method.upper()} by grouptune.\n").save(
        folder / "README.md"
    )
