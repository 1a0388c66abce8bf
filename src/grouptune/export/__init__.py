"""A trained model in the forms that others load: a transformers folder, GGUF, a Modelfile, a repository."""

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
    to upload it to. A new one is private unless `public` is set.
    """
    # These import torch, and `import grouptune` should not.
    from grouptune.core.libraries import explaining_full_disk, quiet_libraries
    from grouptune.export.model_folder import export_model

    with quiet_libraries(), explaining_full_disk():
        export_model(run, folder, trust_remote_code, dtype, gguf, push_to_hub, public)
