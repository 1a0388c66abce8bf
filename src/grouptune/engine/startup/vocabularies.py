"""Refuse a teacher or a reference that would read the policy's token ids as other text, before weights are fetched."""

from typing import Any

from grouptune.core.errors import InputError
from grouptune.models.loading.pretrained import ModelInfo, load_info
from grouptune.recipe.settings import Recipe
from grouptune.runs.folder import model_source


def second_model(recipe: Recipe) -> tuple[str, Any]:
    """What the recipe's frozen model is called in messages, and its name or itself. That is None if there is none."""
    if recipe.method == "distill":
        return "teacher", recipe.distillation.teacher
    return "reference", recipe.preference.reference


def require_same_tokens(recipe: Recipe, info: ModelInfo, has_images: bool) -> None:
    """Raise InputError unless the recipe's frozen model, if any, can read the policy's episodes."""
    role, model = second_model(recipe)
    if model is None or model == recipe.model.name:
        return
    own = info.tokenizer.get_vocab()
    name, trusted = model if isinstance(model, str) else model.config.name_or_path, recipe.model.trust_remote_code
    other = load_info(model_source(name), trusted=trusted) if isinstance(model, str) else _saved_info(name, trusted)
    if other is None:
        if (size := model.config.get_text_config().vocab_size) != info.embedded:
            raise InputError(f"the {role} {name} has another vocabulary than {recipe.model.name}: {size:,} ids")
        return
    theirs = other.tokenizer.get_vocab()
    if not isinstance(model, str) and model.config.get_text_config().vocab_size > max(own.values()):
        # A script may have added tokens, and rows for them, since the model was loaded.
        theirs = {token: number for token, number in own.items() if number >= len(theirs)} | theirs
    if differing := own.items() ^ theirs.items():
        token = min(differing, key=lambda item: (item[1], item[0]))[0]
        raise InputError(
            f"the {role} {name} has another vocabulary than {recipe.model.name}: {len(theirs):,} tokens against "
            f"{len(own):,}, and {token!r} has the id {theirs.get(token)} against {own.get(token)}. "
            "Take a model with the same tokenizer"
        )
    if has_images and (other.family, other.placeholders) != (info.family, info.placeholders):
        raise InputError(f"the {role} {name} is a {other.family} model, and cannot read images made for {info.family}")


def _saved_info(name: str, trusted: bool) -> ModelInfo | None:
    """Of a model that is in memory, if its tokenizer can be found."""
    if not name:
        return None
    try:
        return load_info(name, trusted=trusted)
    except InputError:
        return None
