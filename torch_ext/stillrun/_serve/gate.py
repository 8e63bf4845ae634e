"""What stands before every route: who may ask, how much, how many at once, and what happens when they hang up."""

import asyncio
import hmac
import ipaddress
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import perf_counter

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stillrun._serve.metrics import Metrics
from stillrun._serve.protocol import RequestError
from stillrun._support.messages import cause_of

LARGEST_BODY, SECONDS_FOR_BODY = 4 << 20, 30
HUNG_UP = 499

Handler = Callable[[Request], Awaitable[Response]]

log = logging.getLogger("stillrun")


@dataclass(frozen=True)
class Policy:
    is_loopback: bool
    api_key: str | None
    max_requests: int


def names_loopback(authority: str) -> bool:
    host = re.sub(r":\d+$", "", authority).strip("[]").lower()
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host in ("localhost", "localhost.")


class Gate:
    """The application. A handler finds in `request.state.cleanup` a stack that unwinds when its request has ended."""

    def __init__(self, routes: Mapping[tuple[str, str], Handler], policy: Policy, metrics: Metrics) -> None:
        self.routes, self.policy, self.metrics = routes, policy, metrics
        self.methods = {path: method for method, path in routes}
        self.active = 0
        metrics.watch("active_requests", "That have a body, and have not ended.", lambda: self.active)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start, status = Request(scope, receive), perf_counter(), HUNG_UP
        path = scope["path"].rstrip("/")
        with ExitStack() as request.state.cleanup:
            try:
                handler = self.admit(request, path)
                await self.read(request)
                status = await until_hangup(self.respond(handler, request, send), receive)
            except RequestError as error:
                status = error.status
                await error.response()(scope, never, send)
            except ClientDisconnect:
                pass
        route = path if path in self.methods else "other"
        self.metrics.requests.labels(route, status).inc()
        self.metrics.seconds.labels(route).observe(perf_counter() - start)

    def admit(self, request: Request, path: str) -> Handler:
        """A page in a browser can send to this machine, or have its own name lead here. Those two headers tell."""
        policy, headers = self.policy, request.headers
        if policy.is_loopback and not names_loopback(headers.get("host", "")):
            raise RequestError(403, "the server listens on loopback, and the request names another Host")
        if not policy.api_key and not names_loopback(headers.get("origin", "//localhost").partition("//")[2]):
            raise RequestError(403, "the server has no API key, and the request comes from a foreign Origin")
        if policy.api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), policy.api_key.encode()):
                raise RequestError(401, "the API key is missing or wrong", code="invalid_api_key")
        if path not in self.methods:
            raise RequestError(404, f"there is no such route. This model has {', '.join(self.methods)}")
        if request.method != self.methods[path] and (request.method, self.methods[path]) != ("HEAD", "GET"):
            raise RequestError(405, f"{path} takes {self.methods[path]}")
        if request.method == "POST":
            if self.active >= policy.max_requests:
                raise RequestError(429, f"the server has {self.active} requests already", code="rate_limit_exceeded")
            self.active += 1
            request.state.cleanup.callback(self.leave)
        return self.routes[self.methods[path], path]

    def leave(self) -> None:
        self.active -= 1

    async def read(self, request: Request) -> None:
        """Leaves the body in `request.state.body`."""
        largest = LARGEST_BODY if request.method == "POST" else 0
        too_large = RequestError(413, f"the body has over {largest} bytes")
        if int(request.headers.get("content-length", 0)) > largest:
            raise too_large
        request.state.body = bytearray()
        try:
            async with asyncio.timeout(SECONDS_FOR_BODY):
                async for part in request.stream():
                    request.state.body += part
                    if len(request.state.body) > largest:
                        raise too_large
        except TimeoutError:
            raise RequestError(408, f"the body took over {SECONDS_FOR_BODY} seconds") from None

    async def respond(self, handler: Handler, request: Request, send: Send) -> int:
        try:
            response = await handler(request)
        except RequestError:
            raise
        except Exception as error:
            log.exception("stillrun: a request has failed")
            raise RequestError(500, cause_of(error)) from error
        await response(request.scope, never, send)
        return response.status_code


async def never() -> Message:
    """For a response to listen to, since the gate does that."""
    return await asyncio.Future[Message]()


async def until_hangup(work: Awaitable[int], receive: Receive) -> int:
    """Once the body has been read, all that can be received is that the client has gone or the response is whole."""
    task, hangup = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, hangup], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([task], timeout=0.01)
        return task.result() if task.done() else HUNG_UP
    finally:
        task.cancel()
        hangup.cancel()
