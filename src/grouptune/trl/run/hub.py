"""Uploads a script's model, checkpoints and sampled answers to the Hugging Face Hub."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import TrainerCallback, TrainerState

from grouptune.engine.engine import REFERENCE_FILE
from grouptune.engine.optimizer import OPTIMIZER_FILE
from grouptune.export.upload import open_repository, upload_fault
from grouptune.runs.checkpoints import ENGINE_FILE, PROGRESS_FILE, checkpoint_path
from grouptune.runs.samples import SAMPLES_FOLDER
from grouptune.runs.tied_rows import TIED_ROWS_FILE
from grouptune.training.loop.reporter import REPORT_FILE
from grouptune.trl.configs.classes import Config

log = logging.getLogger(__name__)

HOW_TO_PUBLISH = "set hub_private_repo=False"
LOCAL_ONLY = ["_*", ".lock", "checkpoint-*", "kept-*", "samples/*", REPORT_FILE, TIED_ROWS_FILE]
# A sharded run writes its tensors in numbered parts, with an index.
FOR_RESUMING = [PROGRESS_FILE, ENGINE_FILE, *(f"{Path(name).stem}*" for name in (OPTIMIZER_FILE, REFERENCE_FILE))]


class Hub(TrainerCallback):
    """Uploads folders to the Hub. As a callback, it uploads checkpoints by `hub_strategy`, and the sampled answers.

    An upload that fails during training is tried again at the next save, and at the end.
    """

    def __init__(self, args: Config) -> None:
        self._args, self._answers_repository = args, getattr(args, "log_completions_hub_repo", None)
        self.model_id: str | None = args.hub_model_id  # with its owner, once the Hub has been asked
        self._owed: dict[str, tuple[Path, Callable[[], Any]]] = {}  # pending uploads, by what they upload

    @property
    def acts_in_training(self) -> bool:
        return bool(self._args.push_to_hub or self._answers_repository) and self._args.process_index == 0

    def repository(self, token: str | None = None, private: bool | None = None) -> tuple[HfApi, str]:
        """Create the model's repository if it is missing, and return a client with the repository's full name."""
        args = self._args
        api = HfApi(token=token or args.hub_token)
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        private = args.hub_private_repo if private is None else private
        self.model_id = repository = open_repository(api, name, private, HOW_TO_PUBLISH, branch=args.hub_revision)
        return api, repository

    def upload(self, folder: Path, token: str | None = None, private: bool | None = None, **options: Any) -> Any:
        """Upload a folder to the model's repository, without checkpoints or files that hold sampled answers."""
        api, repository = self.repository(token, private)
        with_answers = ["*.tfevents.*"] if getattr(self._args, "log_completions", False) else []
        defaults = {"revision": self._args.hub_revision, "ignore_patterns": LOCAL_ONLY + with_answers}
        return api.upload_folder(repo_id=repository, folder_path=folder, **defaults | options)

    def attempt(self, what: str, upload: Callable[[], Any], advice: str) -> bool:
        """Call `upload` and return whether it worked. If it fails, only warn."""
        try:
            upload()
        except Exception as error:  # from the network, the server or the transfer library: there is no common class
            log.warning(f"Uploading {what} failed: {upload_fault(error, self._args.hub_token)}. {advice}")
            return False
        return True

    def on_train_begin(self, args: Config, *_: Any, **__: Any) -> None:
        """Create the repositories, so that a bad token is refused before the training and not after it."""
        if args.push_to_hub:
            self.repository()
        if name := self._answers_repository:
            api = HfApi(token=args.hub_token)
            self._answers_repository = open_repository(api, name, args.hub_private_repo, HOW_TO_PUBLISH, "dataset")

    def on_save(self, args: Config, state: TrainerState, *_: Any, **__: Any) -> None:
        folder = checkpoint_path(Path(args.output_dir), state.global_step)
        upload = partial(self.upload, folder, commit_message=f"Training in progress, step {state.global_step}")
        if args.push_to_hub and args.hub_strategy != "end":
            self._owed["the model"] = folder, partial(upload, ignore_patterns=FOR_RESUMING)
        if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
            name = "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name
            self._owed[name] = folder, partial(upload, path_in_repo=name)
        self._upload_owed("Training goes on, and the next save tries again.")

    def on_train_end(self, args: Config, *_: Any, **__: Any) -> None:
        self._upload_owed(f"The files are in {args.output_dir}.")

    def _upload_owed(self, advice: str) -> None:
        if self._answers_repository:
            answers, api = Path(self._args.output_dir) / SAMPLES_FOLDER, HfApi(token=self._args.hub_token)
            upload = partial(api.upload_folder, repo_id=self._answers_repository, repo_type="dataset")
            self._owed["the answers"] = answers, partial(upload, folder_path=answers)
        for what, (folder, owed) in list(self._owed.items()):
            if not folder.is_dir() or self.attempt(what, owed, advice):  # save_total_limit may have removed it
                del self._owed[what]
