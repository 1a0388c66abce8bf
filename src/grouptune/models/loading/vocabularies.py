"""Checks that a teacher or a reference reads token ids as the policy does."""

from typing import Any

from grouptune.core.errors import InputError
from grouptune.models.loading.pretrained import ModelInfo, load_info
from grouptune.models.settings import ModelSettings


def require_same_tokens(role: str, model: Any, policy: ModelSettings, info: ModelInfo, has_images: bool) -> None:
    """Raise InputError if a teacher or a reference would read the policy's token ids as other text.

    `model` is loaded or named, and no weights are fetched. `role` is what the message calls it.
    """
    if model is None or model == policy.name:
        return
    own = info.tokenizer.get_vocab()
    name, trusted = model if isinstance(model, str) else model.config.name_or_path, policy.trust_remote_code
    other = load_info(name, trusted=trusted) if isinstance(model, str) else _info_if_found(name, trusted)
    if other is None:
        if (size := model.config.get_text_config().vocab_size) != info.embedded:
            raise InputError(f"the {role} {name} has another vocabulary than {policy.name}: {size:,} ids")
        return
    theirs = other.tokenizer.get_vocab()
    if not isinstance(model, str) and model.config.get_text_config().vocab_size > max(own.values()):
        # A script may have added tokens, and rows for them, since the model was loaded.
        theirs = {token: number for token, number in own.items() if number >= len(theirs)} | theirs
    if differing := own.items() ^ theirs.items():
        token = min(differing, key=lambda item: (item[1], item[0]))[0]
        raise InputError(
            f"the {role} {name} has another vocabulary than {policy.name}: {len(theirs):,} tokens against "
            f"{len(own):,}, and {token!r} has the id {theirs.get(token)} against {own.get(token)}. "
            "Take a model with the same tokenizer"
        )
    if has_images and (other.family, other.placeholders) != (info.family, info.placeholders):
        raise InputError(f"the {role} {name} is a {other.family} model, and cannot read images made for {info.family}")


def _info_if_found(name: str, trusted: bool) -> ModelInfo | None:
    """Return the tokenizer and config saved under a loaded model's name, or None if there are none."""
    try:
        return load_info(name, trusted=trusted) if name else None
    except InputError:
        return None
