"""Runs the HTTP server in a thread of its own, beside the sampler."""

import socket
import sys
import threading
from typing import Self

import uvicorn

from grouptune.core.errors import InputError
from grouptune.server import limits
from grouptune.server.app import FindDispatcher, make_app

LOOPBACK = "127.0.0.1"
KEEP_ALIVE = 75  # seconds. Longer than clients keep an idle connection, so that none is closed under a new request
CLOSING_TIME = 1  # seconds that open requests get when the server stops
OPEN_FILES = 10_240  # the most that every macOS allows


def listen(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    """Open a listening socket. Port 0 takes any that is free."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # asyncio turns off Nagle's algorithm only on sockets that name their protocol, and it would delay a reply by 40 ms.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


class Server:
    """Serves calls at `url` inside a `with` block, by default on a free port of the loopback address.

    `find_dispatcher` is called in the server's thread with each request's API key, and returns None to refuse it.
    Close the dispatchers before leaving the block, so that their open calls get an error.
    """

    def __init__(
        self,
        find_dispatcher: FindDispatcher,
        listener: socket.socket | None = None,
        capacity: limits.Capacity = limits.UNBOUNDED,
    ) -> None:
        self._listener = listener or listen()
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        config = uvicorn.Config(
            make_app(find_dispatcher, capacity),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=CLOSING_TIME,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), name="server", daemon=True)

    def start(self) -> Self:
        """Begin to serve. Outside a `with` block, the server lasts as long as the process."""
        _allow_many_connections()
        self._thread.start()
        return self

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join(3 * CLOSING_TIME)
        self._listener.close()


def _allow_many_connections() -> None:
    """Raise the limit on open files, which is often 256 or 1,024.

    An agent in this process takes two for each connection, and one that does not close its client keeps them for long.
    """
    if sys.platform != "win32":
        import resource

        present, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if most == resource.RLIM_INFINITY else min(OPEN_FILES, most)
        if present != resource.RLIM_INFINITY and present < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
