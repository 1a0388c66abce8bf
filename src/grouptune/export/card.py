"""Writes model cards: how to prompt a model, its held-out results, and its recipes without secrets or paths."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w
from huggingface_hub import ModelCard, ModelCardData

from grouptune.core.redaction import HIDDEN, redacted
from grouptune.core.state import STATE_FILE
from grouptune.core.tasks import SOLE_TASK
from grouptune.export.usage import Usage
from grouptune.runs.checkpoints import FINAL_FOLDER, latest_checkpoint
from grouptune.runs.record import SavedRun

PRIVATE_KEY = re.compile(r"(token|key|secret|password|passwd|credentials?|cookie|auth|authorization|headers)$", re.I)
TEXT_KEYS = ("prompt", "completion", "content", "stop", "pattern")  # never paths, even if they begin with a slash
ADDRESS = re.compile(r"[a-z][a-z0-9+.-]{1,20}://[^\s'\"]+")
LOCAL_PATH = re.compile(r"(?<![^\s'\"=(,])(?:~|[A-Za-z]:|[/\\][^\s/\\'\"]+)(?:[/\\][^\s/\\'\"]+)+")
SPEEDS = ("runtime", "samples_per_second", "steps_per_second")

_json = partial(json.dumps, ensure_ascii=False)


def write_card(
    folder: Path, name: str, start: str, methods: Sequence[str], sections: Iterable[str] = (), **facts: Any
) -> None:
    """Write README.md for a model that was trained from `start`, with `facts` as further metadata for the Hub.

    A card that is in the folder already keeps its text and its metadata, and only gains the facts that it lacks.
    """
    if (file := folder / "README.md").exists():
        card = ModelCard.load(file, ignore_metadata_errors=True)
    else:
        base = start if re.fullmatch(r"[\w.-]+(/[\w.-]+)?", start) and not os.path.exists(start) else None
        how = f" with {', then '.join(map(str.upper, methods))}" if methods else ""
        parts = [
            f"---\n{ModelCardData(library_name='transformers', base_model=base).to_yaml()}\n---",
            f"# {_code(name)}",
            f"{f'{_code(base)}, trained' if base else 'Trained'}{how} by grouptune.",
            *sections,
        ]
        card = ModelCard("\n\n".join(parts) + "\n")
    card.data.tags = list(dict.fromkeys([*as_list(card.data.tags), "grouptune", *methods, *facts.get("tags", ())]))
    for key, value in facts.items():
        card.data[key] = card.data.get(key) or value
    card.save(file)


def as_list(words: str | Iterable[str] | None) -> list[str]:
    """Return a field of a model card, which may be one text, several or none, as a list."""
    return [words] if isinstance(words, str) else list(words or ())


def export_sections(source: Path, stages: Sequence[SavedRun], usage: Usage, has_gguf: bool) -> Iterator[str]:
    """Yield the Markdown blocks of an export's card: how to prompt the model, its results and its recipes.

    `source` is the model's folder, and `stages` are the runs that trained it, from the first to the last.
    """
    if stages:
        yield from _prompt(usage)
    if has_gguf:
        yield from ("## Ollama", _block("sh", "ollama create my-model -f Modelfile\nollama run my-model"))
    yield from _results(source)
    for number, run in enumerate(stages, 1):
        yield f"## Recipe of stage {number}" if len(stages) > 1 else "## Recipe"
        yield "Defaults are left out. Paths are cut to their last part, and addresses and secrets are hidden."
        yield _block("toml", tomli_w.dumps(_public({"method": run.recipe["method"]} | run.as_written())).rstrip())


def _prompt(usage: Usage) -> Iterator[str]:
    yield "## Prompt"
    yield "Use the tokenizer's chat template." if usage.is_chat else "Write plain text, without a chat template."
    for name, own in (usage.tasks or {SOLE_TASK: usage}).items():
        if blocks := list(_task_prompt(own, own.template_kwargs == usage.template_kwargs)):
            yield from [f"### The task {_code(name)}"] * bool(name) + blocks
    if usage.tools:
        yield from ("## Tools", "It was trained with these. Pass them as `tools` with each request.")
        yield _block("json", _json(usage.tools, indent=2))


def _task_prompt(usage: Usage, is_default: bool) -> Iterator[str]:
    if usage.prompt:
        yield "It was trained on this, with a value in place of each `{field}`. `{{` and `}}` stand for single braces."
    for message in usage.prompt:
        yield from [f"The {_code(message['role'])} message:"] * usage.is_chat
        yield _block("text", message["content"])
    if usage.completion:
        yield from ("It was trained to answer:", _block("text", usage.completion))
    if kwargs := usage.template_kwargs:
        values = _code(_json(_public(kwargs)))
        yield f"The chat template has the defaults {values}." if is_default else f"Give the chat template {values}."
    if usage.stop:
        yield f"Its answers end at {_code(_json(usage.stop))}. Outside transformers, pass that as `stop`."


def _results(source: Path) -> Iterator[str]:
    """Yield a Markdown table of the held-out metrics at the start of the run and at the saved step."""
    try:
        state = json.loads((source / STATE_FILE).read_bytes())
    except (OSError, ValueError):  # the weights are of use without their log
        return
    keeps_best = source.name == FINAL_FOLDER or ((last := latest_checkpoint(source)) and last.keeps_best)
    is_best = keeps_best and state.get("best_global_step") is not None
    step, rows = state["best_global_step" if is_best else "global_step"], dict[int, dict[str, float]]()
    for row in state["log_history"]:
        scores = {key: value for key, value in row.items() if key.startswith("eval_") and not key.endswith(SPEEDS)}
        rows.setdefault(row["step"], {}).update(scores)
    yield "## Results"
    if not rows.get(step):
        yield f"These weights, of step {step:,}, were not evaluated."
        return
    steps = [0, step] if step and rows.get(0) else [step]
    table = [["Held-out metric", *(f"Step {each:,}" for each in steps)], ["---"] * (1 + len(steps))]
    for metric in rows[step]:
        values = (rows[each].get(metric) for each in steps)
        cells = (f"{value:.4g}" if isinstance(value, int | float) else "" for value in values)
        table.append([_code(metric.removeprefix("eval_")).replace("|", "\\|"), *cells])
    yield f"These are the weights of step {step:,}, as evaluated in training."
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _public(value: Any, key: str = "") -> Any:
    """Return a recipe's value with secrets and addresses hidden, and with paths cut to their last part."""
    if PRIVATE_KEY.search(key) and isinstance(value, str | dict | list):
        return HIDDEN
    if isinstance(value, dict):
        return {name: _public(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_public(item, key) for item in value if item is not None]
    if not isinstance(value, str) or key in TEXT_KEYS:
        return value
    if os.path.isabs(value):
        return Path(value).name
    return redacted(LOCAL_PATH.sub(lambda path: re.split(r"[/\\]", path[0])[-1], ADDRESS.sub(HIDDEN, value)))


def _ticks(text: str, least: int) -> str:
    """Return a run of backticks that is longer than any in `text`, to fence it safely in Markdown."""
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", text)))


def _code(text: str) -> str:
    text = re.sub(r"[\r\n]", " ", text)
    return f" {text} ".join([_ticks(text, 1)] * 2) if "`" in text else f"`{text}`"


def _block(language: str, text: str) -> str:
    return f"{(ticks := _ticks(text, 3))}{language}\n{text}\n{ticks}"
