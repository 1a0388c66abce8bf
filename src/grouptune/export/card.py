"""A model card: how to prompt the model, its held-out results, and its recipes without secrets or local paths."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from grouptune.core.redaction import HIDDEN, redacted
from grouptune.core.state import STATE_FILE
from grouptune.recipe.stored import stored_values
from grouptune.runs.checkpoints import FINAL_FOLDER
from grouptune.runs.folder import SavedRun

PRIVATE_KEY = re.compile(r"(token|key|secret|password|passwd|credentials?|cookie|auth|authorization|headers)$", re.I)
TEXT_KEYS = ("prompt", "completion", "content", "stop", "pattern")  # their text may begin with a slash, as /no_think
ADDRESS = re.compile(r"[a-z][a-z0-9+.-]{1,20}://[^\s'\"]+")
LOCAL_PATH = re.compile(r"(?<![^\s'\"=(,])(?:~|[A-Za-z]:|[/\\][^\s/\\'\"]+)(?:[/\\][^\s/\\'\"]+)+")
SPEEDS = ("runtime", "samples_per_second", "steps_per_second")


def model_card(name: str, source: Path, stages: Sequence[SavedRun], start: str, is_chat: bool, has_gguf: bool) -> str:
    """The card of the model `name`, which was saved in `source`.

    `stages` are the runs that trained it, from the last to the first, and `start` is the first one's starting model.
    """
    methods = [run.recipe["method"] for run in reversed(stages)]
    base = start if re.fullmatch(r"[\w.-]+(/[\w.-]+)?", start) and not os.path.exists(start) else None
    data = ModelCardData(library_name="transformers", base_model=base, tags=[*dict.fromkeys(["grouptune", *methods])])
    how = f" with {', then '.join(map(str.upper, methods))}" if methods else ""
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# {_code(name)}",
        f"{f'{_code(base)}, trained' if base else 'Trained'}{how} by grouptune.",
        *(_prompt(stages[0].recipe, is_chat) if stages else ()),
        *(["## Ollama", _block("sh", "ollama create my-model -f Modelfile\nollama run my-model")] if has_gguf else ()),
        *_results(source),
    ]
    for number, run in enumerate(reversed(stages), 1):
        parts += [
            f"## Recipe of stage {number}" if len(stages) > 1 else "## Recipe",
            "Defaults are left out. Paths are cut to their last part, and addresses and secrets are hidden.",
            _block("toml", _toml(_public({"method": run.recipe["method"]} | stored_values(run.path)))),
        ]
    return redacted("\n\n".join(parts)) + "\n"


def _prompt(recipe: Mapping[str, Any], is_chat: bool) -> Iterator[str]:
    data, stop = recipe["data"], recipe["sampling"]["stop"]
    yield "## Prompt"
    yield "Use the tokenizer's chat template." if is_chat else "Write prompts as plain text, without a chat template."
    if prompt := data["prompt"]:
        yield "It was trained on this, with a value in place of each `{field}`. `{{` and `}}` stand for single braces."
        for message in prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]:
            yield from [f"The {_code(message['role'])} message:"] * is_chat
            yield _block("text", message["content"])
    if data["completion"]:
        yield from ("It was trained to answer:", _block("text", data["completion"]))
    if kwargs := data["chat_template_kwargs"]:
        yield f"Give the chat template the arguments {_code(_value(_public(kwargs)))}."
    if stop:
        yield f"Also stop generating at {', '.join(_code(_value(text)) for text in stop)}."


def _results(source: Path) -> Iterator[str]:
    """The evaluations of the saved weights, and of those that the run began with."""
    try:
        state = json.loads((source / STATE_FILE).read_bytes())
    except (OSError, ValueError):  # the weights are of use without their log
        return
    is_best = source.name == FINAL_FOLDER and state.get("best_global_step") is not None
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
    if PRIVATE_KEY.search(key) and isinstance(value, str | dict | list):
        return HIDDEN
    if isinstance(value, dict):
        return {name: _public(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_public(item, key) for item in value]
    if not isinstance(value, str) or key in TEXT_KEYS:
        return value
    if os.path.isabs(value):
        return Path(value).name
    return LOCAL_PATH.sub(lambda path: re.split(r"[/\\]", path[0])[-1], ADDRESS.sub(HIDDEN, value))


def _toml(recipe: Mapping[str, Any]) -> str:
    def lines(table: Mapping[str, Any]) -> list[str]:
        return [f"{key} = {_value(value)}" for key, value in table.items()]

    text = lines({key: value for key, value in recipe.items() if not isinstance(value, dict | list)})
    for key, value in recipe.items():
        for table in value if isinstance(value, list) else [value] * isinstance(value, dict):
            text += ["", f"[[{key}]]" if isinstance(value, list) else f"[{key}]", *lines(table)]
    return "\n".join(text)


def _value(value: Any) -> str:
    """A TOML value on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(key)} = {_value(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_value, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


def _ticks(text: str, least: int) -> str:
    """More backticks than any run in `text`, so that it stays text in Markdown."""
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", text)))


def _code(text: str) -> str:
    text = re.sub(r"[\r\n]", " ", text)
    return f" {text} ".join([_ticks(text, 1)] * 2) if "`" in text else f"`{text}`"


def _block(language: str, text: str) -> str:
    return f"{(ticks := _ticks(text, 3))}{language}\n{text}\n{ticks}"
