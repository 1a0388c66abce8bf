"""Opens repositories on the Hugging Face Hub and uploads to them, for `export` and for TRL scripts."""

import logging
import shlex
from pathlib import Path

from huggingface_hub import HfApi

from grouptune.core.errors import InputError, TrainingError, first_line
from grouptune.models.loading.sources import LOG_IN

log = logging.getLogger(__name__)

# An earlier model's files, which would be loaded in place of the new ones. The repository's history keeps them.
REPLACED = ["model.safetensors*", "model-*.safetensors", "adapter_*", "model.gguf", "Modelfile"]


def open_repository(
    api: HfApi,
    name: str,
    private: bool | None,
    how_to_publish: str,
    repo_type: str | None = None,
    branch: str | None = None,
) -> str:
    """Create a Hub repository and its `branch` if they are new, check for write access, and return its full name.

    Raises InputError if the repository should be `private` and is public. One that exists keeps its visibility.
    """
    try:
        name = api.create_repo(name, repo_type=repo_type, private=private, exist_ok=True).repo_id
        api.auth_check(name, repo_type=repo_type, write=True)  # `create_repo` hides a refusal for an existing one
        is_private = private is not None and api.repo_info(name, repo_type=repo_type).private
        is_exposed = private and not is_private
        if branch and not branch.startswith("refs/") and not is_exposed:
            api.create_branch(name, branch=branch, exist_ok=True)
    except Exception as error:  # from the name, the network or the server: there is no common class
        raise InputError(
            f"cannot push to {name!r:.100} on the Hub: {upload_fault(error, api.token)}. "
            f"It takes OWNER/NAME, and a token that may write: {LOG_IN}."
        ) from None
    if is_exposed:
        raise InputError(
            f"{name} exists on the Hub and is public, so nothing is pushed to it. "
            f"To publish there, {how_to_publish}. Or name another repository, or make this one private."
        )
    if private is False and is_private:
        log.warning(f"{name} stays private, as publishing it would show its history too. Its settings can change that.")
    return name


def upload_fault(error: Exception, token: object) -> str:
    """Describe an error of the Hub's client in one line, without the access token."""
    text = first_line(error).rstrip(".")
    return text.replace(token, "***") if token and isinstance(token, str) else text


def push(api: HfApi, folder: Path, repository: str) -> None:
    """Upload an exported folder in one commit, which also deletes any earlier model's weights from the repository."""
    try:
        api.upload_folder(
            repo_id=repository, folder_path=folder, commit_message="Export from grouptune", delete_patterns=REPLACED
        )
    except Exception as error:
        raise TrainingError(
            f"The model is in {folder}, but pushing it failed: {upload_fault(error, api.token)}. "
            f"To try again: {shlex.join(['hf', 'upload', repository, str(folder), '.'])}"
        ) from None
    log.info(f"Pushed it to {api.endpoint}/{repository}")
