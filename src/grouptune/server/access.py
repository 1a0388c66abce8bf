"""Decides who may use the server."""

import ipaddress
import re
import secrets
from collections.abc import Callable
from http import HTTPStatus

from starlette.requests import Request

from grouptune.core.errors import InputError
from grouptune.server.dispatcher import Dispatcher
from grouptune.server.errors import ApiError


def is_loopback(host: str) -> bool:
    """Return whether a host name or an address can only mean this machine. It asks no name server."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_key(host: str, key: str | None) -> None:
    """Raise InputError unless `key` can be sent in a header, and there is one if other machines can reach `host`."""
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise InputError("an API key must be printable ASCII characters, without spaces")
    if not key and not is_loopback(host):
        raise InputError(f"other machines can reach the host {host!r}, so it needs a key. Set GROUPTUNE_API_KEY")


def with_key(dispatcher: Dispatcher, key: str | None) -> Callable[[str], Dispatcher | None]:
    """Return a function that gives `dispatcher` for this API key alone, or for any if there is no `key`."""

    def find_dispatcher(given: str) -> Dispatcher | None:
        return dispatcher if not key or secrets.compare_digest(given.encode("latin-1"), key.encode()) else None

    return find_dispatcher


def require_local_program(request: Request) -> None:
    """Refuse a request that a web page may have sent, since any page that the user opens can reach a local port.

    A browser names the page in Origin or Sec-Fetch-Site, and a page that has pointed its own name at this machine
    shows in Host. No page can send JSON as such without asking first, which this server never grants.
    """
    headers = request.headers
    name = headers.get("host", "")
    name = name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]
    if not is_loopback(name) or "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        message = "Without an API key, this server answers only programs that call it as localhost, and no web pages."
        raise ApiError(message, None, "forbidden", HTTPStatus.FORBIDDEN)
    if request.method == "POST" and headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        message = "Send the header Content-Type: application/json."
        raise ApiError(message, None, "unsupported_media_type", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
