"""Keeps tokens, keys and passwords out of what is printed and saved."""

import logging
import os
import re
import traceback
from typing import Any

HIDDEN = "***"
SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
SHORTEST_SECRET = 12  # a shorter value is more likely a setting, and would be found in innocent text
SECRETS = re.compile(
    r"""(?<=://)[^/\s@'"]{1,500}(?=@)  # the user and password of an address
    | (?<=[?&])(?P<name>[\w-]{0,40}(?:token|key|secret|password|signature)=)[^&\s'"]+
    | (?<=Bearer\ )[\w.~+/=-]{16,}
    | \bhf_[a-z0-9]{30,} | \bsk-[\w-]{30,}""",
    re.VERBOSE | re.IGNORECASE,
)


def redacted(value: Any) -> Any:
    """A copy of `value` with its secrets replaced by "***". Takes text, or lists and dicts with text in them."""
    known = [
        text
        for name, text in os.environ.items()
        if SECRET_NAME.search(name) and len(text) >= SHORTEST_SECRET and not os.path.isabs(text)
    ]

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [clean(inner) for inner in item]
        if not isinstance(item, str):
            return item
        for secret in known:
            item = item.replace(secret, HIDDEN)
        return SECRETS.sub(lambda match: (match["name"] or "") + HIDDEN, item)

    return clean(value)


def warn_redacted(log: logging.Logger, text: str, error: BaseException | None = None) -> None:
    """Log a warning about user code, with the traceback, redacted because it may quote a key. Every rank prints it."""
    lines = traceback.format_exception(error) if error else []
    log.warning(redacted("".join([f"{text}\n", *lines]).rstrip()), extra={"is_local": True})
