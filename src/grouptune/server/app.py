"""Defines the HTTP routes, which run in the server's own thread."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from grouptune.server import limits
from grouptune.server.access import require_local_program
from grouptune.server.calls import ChatCall, read_call
from grouptune.server.dispatcher import Dispatcher, Exchange
from grouptune.server.errors import ApiError
from grouptune.server.replies import Reply
from grouptune.server.schema import read_body
from grouptune.server.sessions import Session

FindDispatcher = Callable[[str], Dispatcher | None]  # by API key

CHUNK_INTERVAL = 0.04  # seconds. A chunk for every token would take the processor and the GIL from the sampler
QUICK_BODY = 2**16  # bytes. A larger body, or one with an image, is read in another thread
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Allowance:
    """Counts something that all requests share, and refuses one that would take more than is left."""

    def __init__(self, total: float, unit: str) -> None:
        self._total, self._left, self._unit = total, total, unit

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        if amount > self._left:
            message = f"The server is full: it takes {self._total:,} {self._unit} at a time. Try again shortly."
            raise ApiError(message, None, "rate_limit_exceeded", HTTPStatus.TOO_MANY_REQUESTS)
        self._left -= amount
        try:
            yield
        finally:
            self._left += amount


class ChatCompletions:
    """Answers requests for chat completions. It is an ASGI application, so that it can tell when a client leaves."""

    def __init__(self, dispatcher_of: Callable[[Request], Dispatcher], capacity: limits.Capacity) -> None:
        self._dispatcher_of = dispatcher_of
        self._answers, self._bytes = Allowance(capacity.answers, "answers"), Allowance(capacity.body_bytes, "bytes")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, news, loop = Request(scope, receive), asyncio.Event(), asyncio.get_running_loop()

        def notify() -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(news.set)

        with ExitStack() as held, suppress(ClientDisconnect):
            dispatcher = self._dispatcher_of(request)
            call = await self._read(request, dispatcher.session, held)
            exchange = Exchange(dispatcher.session, call, notify)
            leaving = asyncio.ensure_future(receive())  # after the body, the only message is the disconnection
            leaving.add_done_callback(lambda _: news.set())
            held.callback(leaving.cancel)
            held.callback(exchange.cancel)
            dispatcher.submit(exchange)
            await news.wait()
            if exchange.error:
                raise exchange.error
            if leaving.done():
                return
            if not call.body.stream:
                whole = Reply(exchange).whole
                await _json(await run_in_threadpool(whole) if call.body.logprobs else whole())(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": STREAM_HEADERS})
            async for events in _events(exchange, news):
                if leaving.done():
                    return
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            await send({"type": "http.response.body"})

    async def _read(self, request: Request, session: Session, held: ExitStack) -> ChatCall:
        """Receive and check a request's body, within the limits. `held` gives back what it takes of them."""
        content, declared = bytearray(), int(request.headers.get("content-length", 0))
        _require_small(declared)
        with self._answers.taking(1):  # a full server refuses before it reads
            pass
        async for piece in request.stream():
            held.enter_context(self._bytes.taking(len(piece)))
            content += piece
            _require_small(len(content))
        sent, codec = bytes(content), session.model.codec
        is_quick = len(sent) <= QUICK_BODY
        body = read_body(sent) if is_quick else await run_in_threadpool(read_body, sent)
        held.enter_context(self._answers.taking(body.n))
        is_quick &= not any(part.image_url for message in body.messages for part in message.content)
        return read_call(body, codec) if is_quick else await run_in_threadpool(read_call, body, codec)


def make_app(find_dispatcher: FindDispatcher, capacity: limits.Capacity) -> Starlette:
    """Make the application. If `find_dispatcher` has one for the empty key, only local programs may use it."""
    started = int(time.time())

    def dispatcher_of(request: Request) -> Dispatcher:
        if find_dispatcher(""):
            require_local_program(request)
        if dispatcher := find_dispatcher(_api_key(request)):
            return dispatcher
        message = "Incorrect API key provided. Send it as a bearer token. In training, a key ends with its episode."
        raise ApiError(message, None, "invalid_api_key", HTTPStatus.UNAUTHORIZED)

    async def models(request: Request) -> Response:
        model = dispatcher_of(request).session.model
        name = request.path_params.get("name")  # any name is this model's
        entry = {"id": name or model.name, "object": "model", "created": started, "owned_by": "grouptune"}
        entry["max_model_len"] = model.context_length
        return _json(entry if name else {"object": "list", "data": [entry]})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}. This server has POST /v1/chat/completions and GET /v1/models."
            error = ApiError(message, None, "unknown_url", error.status_code)
        elif not isinstance(error, ApiError):
            error = ApiError.internal(error)
        if dispatcher := find_dispatcher(_api_key(request)):
            dispatcher.last_error = str(error)
        return _json(error.body(), error.status)

    routes = [
        Route("/v1/chat/completions", ChatCompletions(dispatcher_of, capacity), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
    ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys([ApiError, HTTPException, Exception], refuse))


async def _events(exchange: Exchange, news: asyncio.Event) -> AsyncIterator[bytes]:
    """Yield the server-sent events of a streamed call at short intervals, until it has ended."""
    reply = Reply(exchange)
    while True:
        news.clear()
        has_ended = exchange.has_ended
        chunks = [exchange.error.body()] if exchange.error else reply.chunks(has_ended)
        yield b"".join(b"data: %s\n\n" % _encoded(chunk) for chunk in chunks) + b"data: [DONE]\n\n" * has_ended
        if has_ended:
            return
        timer = asyncio.get_running_loop().call_later(CHUNK_INTERVAL, news.set)
        await news.wait()
        timer.cancel()


def _api_key(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _require_small(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"A request's body may have {limits.BODY_BYTES:,} bytes."
        raise ApiError(message, None, "request_too_large", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _json(value: Any, status: int = HTTPStatus.OK) -> Response:
    return Response(_encoded(value), status, media_type="application/json")


def _encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()  # in ASCII, since clients split lines at U+2028 too
