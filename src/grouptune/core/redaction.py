"""Keeps tokens, keys and passwords out of what is printed and saved."""

import logging
import os
import re
import traceback
from typing import Any

from grouptune.core.tables import map_texts, texts_in, within_task

HIDDEN = "***"
SECRET_VARIABLE = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
SHORTEST_SECRET = 12  # a shorter value is more likely a setting, and would be found in innocent text
# Matches the end of a name that holds a credential. "sort_key" and "eos_token" do not match.
SECRET_NAME = (
    r"(?:(?:api|access|auth|secret|private|subscription)[_-]?key|secret|password|passwd|passphrase|pwd|credentials?"
    r"|cookie|authorization|(?:(?<![\w-])|(?:access|api|auth|bearer|github|hf|hub|id|refresh|security|session)[_-]?)token)"
)
SECRETS = re.compile(
    rf"""(?<=://)[^/\s@'"]{{1,500}}(?=@)  # the user and password of an address
    | (?<=[?&])(?P<name>(?:key|sig|[\w-]{{0,40}}(?:signature|{SECRET_NAME}))=)[^&\s'"{{][^&\s'"]*
    | (?<=password=)[^\s;&'"{{]+ | (?<=pwd=)[^\s;&'"{{]+  # in a database's connection string
    | (?<=Bearer\ )[\w.~+/=-]{{16,}}
    | \bhf_[a-z0-9]{{30,}} | \bsk-[\w-]{{30,}}""",
    re.VERBOSE | re.IGNORECASE,
)
# Under any other name that ends in "key" or "token", such as "openai_key", a credential is known by its random look.
RANDOM_TEXT = re.compile(r"(?=.*\d)[\w.~+/=:-]{20,}", re.ASCII)
# The recipe's keys that may hold a credential: addresses, and tables that are passed on to other code.
ADDRESS_KEYS = re.compile(r"environment\.use|rewards\.\d+\.base_url|data\.(train|eval)(\.\d+)?")
PASSED_ON_KEYS = re.compile(r"(environment\.(kwargs|headers)|rewards\.\d+\.options|data\.source_kwargs)\..*")
ARGUMENT_KEYS = re.compile(r"agent\.command\.\d+")


def redacted(value: Any) -> Any:
    """Return a copy of text, or of lists and dicts of text, with "***" for whatever looks like a secret.

    This guesses from the text, so it is for messages and other output. Never apply it to an input of a run.
    """
    known = [
        text
        for name, text in os.environ.items()
        if SECRET_VARIABLE.search(name) and len(text) >= SHORTEST_SECRET and not os.path.isabs(text)
    ]

    def clean(_: str, text: str) -> str:
        for secret in known:
            text = text.replace(secret, HIDDEN)
        return SECRETS.sub(lambda match: (match["name"] or "") + HIDDEN, text)

    return map_texts(clean, value)


def without_secrets(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a recipe with "***" for the secrets under the keys that hold credentials.

    All other keys, such as prompts and patterns, stay exactly as they are.
    """

    def clean(place: str, text: str) -> str:
        key = within_task(place)
        if ARGUMENT_KEYS.fullmatch(key):
            command, _, number = place.rpartition(".")
            return _argument_without_secret(texts.get(f"{command}.{int(number) - 1}", ""), text)
        if PASSED_ON_KEYS.fullmatch(key):
            return _value_without_secret(key, text)
        return redacted(text) if ADDRESS_KEYS.fullmatch(key) and "://" in text else text

    texts = dict(texts_in(recipe))
    cleaned: dict[str, Any] = map_texts(clean, recipe)
    return cleaned


def _value_without_secret(name: str, text: str) -> str:
    """Return "***" if `name` says that `text` is a credential, and otherwise the text with any secret in it hidden."""
    is_random_key = name.lower().endswith(("key", "token")) and RANDOM_TEXT.fullmatch(text)
    is_secret = is_random_key or re.search(f"{SECRET_NAME}$", name, re.IGNORECASE)
    return HIDDEN if is_secret and "${" not in text else redacted(text)  # "${NAME}" only names a variable


def _argument_without_secret(previous: str, argument: str) -> str:
    """Hide the credential in a command's argument, given as `--name value`, `--name=value` or `NAME=value`."""
    if named := re.fullmatch(r"(-*([\w-]+)=)(.+)", argument, re.DOTALL):
        return named[1] + _value_without_secret(named[2], named[3])
    is_value = re.fullmatch(r"-+[\w-]+", previous) and not argument.startswith("--")
    return _value_without_secret(previous.lstrip("-") if is_value else "", argument)


def warn_redacted(log: logging.Logger, text: str, error: BaseException | None = None) -> None:
    """Log a warning on every worker, with the traceback of `error` if given, and with secrets hidden."""
    lines = traceback.format_exception(error) if error else []
    log.warning(redacted("".join([f"{text}\n", *lines]).rstrip()), extra={"is_local": True})
