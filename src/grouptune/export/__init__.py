"""Exports a trained model as a transformers folder, a GGUF file or a repository on the Hub."""

import os


def export(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    trust_remote_code: bool = False,
    dtype: str = "float32",
    gguf: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    """Write a run's newest model, or a checkpoint's, as one that plain transformers loads. Adapters are merged.

    The folder gets a model card, and with `gguf` the files for llama.cpp and Ollama. `push_to_hub` names a repository
    to upload it to. Without `public`, a new repository is private and one that is public already is refused.
    """
    # These import torch, and `import grouptune` should not.
    from grouptune.core.libraries import explaining_full_disk, quiet_libraries
    from grouptune.export.model_folder import export_model

    with quiet_libraries(), explaining_full_disk():
        export_model(run, folder, trust_remote_code, dtype, gguf, push_to_hub, public)
