"""Find the tokens with which a teacher ends an answer."""

from contextlib import suppress
from typing import Any

from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.models.loading.pretrained import load_info


def end_tokens(teacher: Any, trusted: bool) -> frozenset[int]:
    """Return the ids that end a teacher's answers, by its generation config, its tokenizer and its chat template.

    `teacher` is a name, or a loaded model whose files may be gone. No weights are fetched.
    """
    if isinstance(teacher, str):
        info = load_info(teacher, trusted=trusted)
        return Codec(info.tokenizer, info.stop_ids).stop_ids
    declared = teacher.generation_config.eos_token_id
    ends = frozenset(declared if isinstance(declared, list) else {declared} - {None})
    with suppress(InputError):
        return ends | end_tokens(teacher.config.name_or_path, trusted) if teacher.config.name_or_path else ends
    return ends
