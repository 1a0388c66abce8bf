"""An exported folder, pushed to a repository of the Hugging Face Hub."""

import logging
import shlex
from pathlib import Path

from huggingface_hub import HfApi

from grouptune.core.errors import InputError, TrainingError, first_line
from grouptune.models.loading.sources import LOG_IN

log = logging.getLogger(__name__)

# An earlier model's files, which would be loaded in place of the new ones. The repository's history keeps them.
REPLACED = ["model.safetensors*", "model-*.safetensors", "adapter_*", "model.gguf", "Modelfile"]


def open_repository(name: str, is_public: bool) -> str:
    """Make the repository if it is new, and return its full name. One that exists keeps its visibility."""
    try:
        return HfApi().create_repo(name, private=not is_public, exist_ok=True).repo_id
    except Exception as error:  # from the name, the network or the server: there is no common class
        advice = f"It takes OWNER/NAME, and a token that may write: {LOG_IN}."
        raise InputError(
            f"cannot push to {name!r:.100} on the Hub: {first_line(error).rstrip('.')}. {advice}"
        ) from None


def push(folder: Path, repository: str) -> None:
    api = HfApi()
    try:
        api.upload_folder(
            repo_id=repository, folder_path=folder, commit_message="Export from grouptune", delete_patterns=REPLACED
        )
    except Exception as error:
        raise TrainingError(
            f"The model is in {folder}, but pushing it failed: {first_line(error).rstrip('.')}. "
            f"To try again: {shlex.join(['hf', 'upload', repository, str(folder), '.'])}"
        ) from None
    log.info(f"Pushed it to {api.endpoint}/{repository}")
