"""A run's model, written to a new folder that needs nothing of grouptune."""

import errno
import importlib.util
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel

from grouptune.core.errors import InputError
from grouptune.core.files import REPLACED, writing_folder
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.template import Template
from grouptune.export.card import model_card
from grouptune.export.older_readers import write_for_older_readers
from grouptune.export.ollama import modelfile
from grouptune.export.upload import open_repository, push
from grouptune.models.loading.classifiers import holds_classifier
from grouptune.models.loading.pretrained import base_model_name, load_info, load_plain_model
from grouptune.models.loading.sources import Source
from grouptune.models.saving import save_model
from grouptune.models.weights import stays_fp32
from grouptune.runs.fingerprints import START
from grouptune.runs.folder import is_run
from grouptune.runs.latest_model import newest_model
from grouptune.runs.lineage import check_origins, stages
from grouptune.runs.output_paths import require_possible_folder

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
    """All that can be refused without the weights is refused before they are loaded."""
    if dtype not in DTYPES:
        raise InputError(f"the dtype must be one of {', '.join(DTYPES)}, not {dtype!r:.40}")
    if public and push_to_hub is None:
        raise InputError("--public needs --push-to-hub OWNER/NAME")
    if os.path.isfile(folder) or (os.path.isdir(folder) and os.listdir(folder)):
        raise InputError(f"{folder} exists already; export writes a new folder")
    require_possible_folder(Path(folder), "cannot export to", REPLACED)
    name, target = _model_to_export(run), Path(folder).resolve()
    check_origins(name)
    info, runs = load_info(name, trusted=trust_remote_code), list(stages(name))
    is_chat = bool(info.tokenizer.chat_template) and not (runs and runs[0].has_plain_prompts)
    start = runs[-1].settings[START] if runs else base_model_name(name) or ""
    texts = {"README.md": model_card(target.name, Path(name), runs, start, is_chat, gguf)}
    if gguf:
        settings = runs[0].settings if runs else {}
        kwargs = runs[0].recipe["data"]["chat_template_kwargs"] if runs else {}
        codec = Codec(info.tokenizer, info.stop_ids, kwargs)
        write_gguf = _gguf_writer(name, codec, trust_remote_code)
        system, stop = _system_message(settings), settings.get("sampling.stop", ())
        texts["Modelfile"] = modelfile(GGUF_FILE, codec, is_chat, system, stop)
        if settings.get("environment.tools"):
            log.warning(
                "The Modelfile has no tools, so Ollama will refuse them. llama-server takes them, with --jinja."
            )
    repository = None if push_to_hub is None else open_repository(push_to_hub, public)

    model = _rounded(load_plain_model(name, trust_remote_code), dtype)
    with writing_folder(target) as partial:
        save_model(partial, model, info.tokenizer, info.stop_ids, info.processor)
        write_for_older_readers(partial, dtype)
        if gguf:
            write_gguf(partial / GGUF_FILE, model, DTYPES[dtype], codec, kwargs)
        for file, text in texts.items():
            (partial / file).write_text(text, encoding="utf-8", newline="\n")
    log.info(f"Exported {name} to {target}")
    if repository:
        push(target, repository)


def _model_to_export(run: str | os.PathLike[str]) -> str:
    try:
        os.scandir(run).close()
    except OSError as error:
        known = {errno.ENOENT: "no such folder", errno.ENOTDIR: "it is a file"}
        raise InputError(f"{os.fspath(run):.200}: {known.get(error.errno or 0, error.strerror)}") from None
    source = Path(run).resolve()
    if not (name := newest_model(source)):
        if is_run(source):
            raise InputError(f"{run} has no whole checkpoint or final model yet; train it first")
        return str(source)
    # A script's save_model writes beside its checkpoints, which may be from a later run.
    saved_at = [path.stat().st_mtime_ns for path in source.glob("*model*.safetensors")]
    return str(source) if saved_at and max(saved_at) >= Path(name).stat().st_mtime_ns else name


def _gguf_writer(name: str, codec: Codec, trusted: bool) -> Callable[..., None]:
    """`write_gguf`, if it is installed and can write the model `name`."""
    if importlib.util.find_spec("gguf") is None:
        raise InputError("--gguf needs the package gguf: install grouptune with the extra 'gguf'")
    from grouptune.export.gguf_file import require_gguf_support, write_gguf

    if holds_classifier(name):
        raise InputError(f"{name} is a reward model, and only a model that writes text can be written as GGUF")
    base = Source(name).base() or Source(name)
    require_gguf_support(AutoConfig.from_pretrained(base.name, trust_remote_code=trusted, **base.options), codec)
    return write_gguf


def _system_message(settings: Mapping[str, Any]) -> str | None:
    """The recipe's system message, if it is the same for all rows."""
    prompt = settings.get("data.prompt")
    if not isinstance(prompt, list) or prompt[0]["role"] != "system":
        return None
    template = Template(prompt[0]["content"], "data.prompt")
    return None if template.columns else template.fill({})


def _rounded(model: PreTrainedModel, name: str) -> PreTrainedModel:
    """The model with its weights in the dtype `name`, but for those that transformers keeps in fp32."""
    dtype = DTYPES[name]
    for key, parameter in model.named_parameters():
        if parameter.dtype == torch.float32 != dtype and not stays_fp32(model, key, dtype):
            if (values := parameter.data.to(dtype)).isinf().any() and not parameter.isinf().any():
                raise InputError(f"{key} has values that are too large for {name}; export it as bfloat16 or float32")
            parameter.data = values
    return model
