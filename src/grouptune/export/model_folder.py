"""Writes a run's model to a new folder that loads without grouptune."""

import errno
import importlib.util
import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import HfApi
from transformers import AutoConfig, PreTrainedModel

from grouptune.core.errors import InputError
from grouptune.core.files import REPLACED, writing_folder
from grouptune.data.chat.codec import Codec
from grouptune.export.card import export_sections, write_card
from grouptune.export.older_readers import write_for_older_readers
from grouptune.export.ollama import modelfile
from grouptune.export.stop_texts import write_stop_texts
from grouptune.export.tokenizer_settings import set_chat_defaults, set_response_template, show_written_tokens
from grouptune.export.upload import open_repository, push
from grouptune.export.usage import Usage
from grouptune.models.loading.classifiers import holds_classifier
from grouptune.models.loading.pretrained import FINGERPRINTER, base_model_name, load_info, load_plain_model
from grouptune.models.loading.sources import Source
from grouptune.models.saving import save_model
from grouptune.models.weights import stays_fp32
from grouptune.runs.checkpoints import newest_model
from grouptune.runs.fingerprints import START
from grouptune.runs.lineage import stages, warn_of_changed_origins
from grouptune.runs.output_paths import require_possible_folder
from grouptune.runs.record import is_run

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
GGUF_FILE = "model.gguf"


def export_model(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    trust_remote_code: bool,
    dtype: str,
    gguf: bool,
    push_to_hub: str | None,
    public: bool,
) -> None:
    """Write a run's model to a new folder, and push that to the Hub if asked.

    Every refusal that does not need the weights comes before they are loaded.
    """
    if dtype not in DTYPES:
        raise InputError(f"the dtype must be one of {', '.join(DTYPES)}, not {dtype!r:.40}")
    if public and push_to_hub is None:
        raise InputError("--public needs --push-to-hub OWNER/NAME")
    if os.path.isfile(folder) or (os.path.isdir(folder) and os.listdir(folder)):
        raise InputError(f"{folder} exists already; export writes a new folder")
    require_possible_folder(Path(folder), "cannot export to", REPLACED)
    name, target = _model_to_export(run), Path(folder).resolve()
    warn_of_changed_origins(name, FINGERPRINTER)
    info, runs = load_info(name, trusted=trust_remote_code), list(stages(name))[::-1]
    for stage in runs[-1:]:
        stage.require_whole(stage.recipe, texts_only=True)
    usage = Usage.of(name, runs[-1] if runs else None, bool(info.tokenizer.chat_template))
    set_chat_defaults(info, usage)
    codec = Codec(info.tokenizer, info.stop_ids, usage.template_kwargs)
    sections = list(export_sections(Path(name), runs, usage, gguf))
    if gguf:
        write_gguf, for_ollama = _gguf_writer(name, codec, trust_remote_code), modelfile(GGUF_FILE, codec, usage)
    api = HfApi()
    repository = push_to_hub is not None and open_repository(api, push_to_hub, not public, "add --public")

    model = _rounded(load_plain_model(name, trust_remote_code), dtype)
    with writing_folder(target) as partial:
        set_response_template(codec, info.family, usage)
        save_model(partial, model, info.tokenizer, codec.stop_ids, info.processor)
        write_stop_texts(partial, codec, usage)
        show_written_tokens(partial, codec)
        write_for_older_readers(partial, dtype)
        start = runs[0].settings[START] if runs else base_model_name(name) or ""
        write_card(partial, target.name, start, [stage.recipe["method"] for stage in runs], sections)
        if gguf:
            write_gguf(partial / GGUF_FILE, model, DTYPES[dtype], codec, usage)
            (partial / "Modelfile").write_text(for_ollama, encoding="utf-8", newline="\n")
    log.info(f"Exported {name} to {target}")
    if repository:
        push(api, target, repository)


def _model_to_export(run: str | os.PathLike[str]) -> str:
    try:
        os.scandir(run).close()
    except OSError as error:
        known = {errno.ENOENT: "no such folder", errno.ENOTDIR: "it is a file"}
        raise InputError(f"{os.fspath(run):.200}: {known.get(error.errno or 0, error.strerror)}") from None
    source = Path(run).resolve()
    if (name := newest_model(source)) is None and is_run(source):
        raise InputError(f"{run} has no whole checkpoint or final model yet; train it first")
    return name or str(source)


def _gguf_writer(name: str, codec: Codec, trusted: bool) -> Callable[..., None]:
    """Return the function that writes GGUF, or raise InputError if it is not installed or cannot write this model."""
    if importlib.util.find_spec("gguf") is None:
        raise InputError("--gguf needs the package gguf: install grouptune with the extra 'gguf'")
    from grouptune.export.gguf_file import require_gguf_support, write_gguf

    if holds_classifier(name):
        raise InputError(f"{name} is a reward model, and only a model that writes text can be written as GGUF")
    base = Source(name).base() or Source(name)
    require_gguf_support(AutoConfig.from_pretrained(base.name, trust_remote_code=trusted, **base.options), codec)
    return write_gguf


def _rounded(model: PreTrainedModel, name: str) -> PreTrainedModel:
    """Cast a model's weights to the named dtype, except those that transformers keeps in fp32."""
    dtype = DTYPES[name]
    for key, parameter in model.named_parameters():
        if parameter.dtype == torch.float32 != dtype and not stays_fp32(model, key, dtype):
            if (values := parameter.data.to(dtype)).isinf().any() and not parameter.isinf().any():
                raise InputError(f"{key} has values that are too large for {name}; export it as bfloat16 or float32")
            parameter.data = values
    return model
