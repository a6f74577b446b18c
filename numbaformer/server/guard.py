"""What every request passes first: its host, its origin, its key, its size and the length of the queue."""

import asyncio
import hmac
import ipaddress
import json
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from traceback import format_tb
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from numbaformer.errors import InputError
from numbaformer.server import limits, page_files
from numbaformer.server.bodies import Allowance, Bodies
from numbaformer.server.limits import RequestError
from numbaformer.server.origins import check_origin

log = logging.getLogger(__name__)

OPEN_PATHS = *page_files.FILES, "/health"  # they need no key, and say nothing of the model
_LARGE_PATHS = "/v1/", "/v2/", "/rerank"  # whose clients send large batches by default
_HEADERS = [
    (b"content-security-policy", page_files.CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        text = json.dumps(content, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
        return text.encode(errors="backslashreplace")  # half of a surrogate pair can only be an escape


def refusal(error: RequestError) -> Response:
    extra = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}
    return JsonResponse(error.body, error.status, extra.get(error.status))


def as_request_error(error: BaseException) -> RequestError:
    """A fault of ours is logged by its type and place alone, since its message might quote a prompt."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError):
        return RequestError(str(error))
    log.error(f"A request failed with {type(error).__name__}:\n{''.join(format_tb(error.__traceback__))}")
    return RequestError("the server failed to answer this request", status=500)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def is_multipart(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


class Guard:
    """A handler adds to `scope["on_leaving"]` whatever must happen when its client is answered or gone."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, origins: Collection[str], takes_files: bool
    ) -> None:
        self.app, self._key, self.requests = app, api_key and f"bearer {api_key}".encode(), 0
        self._origins, self._takes_files, self._bodies = origins, takes_files, Bodies()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(
                {**message, "headers": [*message["headers"], *_HEADERS]} if "headers" in message else message
            )

        on_leaving: list[Callable[[], Any]] = []
        counts = scope["method"] == "POST"
        self.requests += counts
        try:
            headers = Headers(scope=scope)
            self._check(scope, headers)
            announced, allowance = int(headers.get("content-length", 0)), self._allowance(scope, headers)
            if (body := await self._bodies.read(receive, announced, allowance, on_leaving)) is not None:
                await self._handle({**scope, "on_leaving": on_leaving}, body, receive, send_with_headers)
        except Exception as error:
            if (response := refusal(as_request_error(error))) and not has_begun:
                await response(scope, receive, send_with_headers)
        finally:
            self.requests -= counts
            for call in on_leaving:
                call()

    def _check(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "")
        # With no key, a web page could point its own name at this machine (DNS rebinding).
        if not self._key and not is_loopback(_name(host)):
            raise RequestError(
                "the Host header must be localhost or a loopback address, unless there is an --api-key"
            )
        check_origin(headers, self._origins, bool(self._key))
        if self._key and scope["path"] not in OPEN_PATHS:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given[:7].lower() + given[7:], self._key):
                raise RequestError(
                    "give the API key, as Authorization: Bearer KEY", None, 401, "invalid_api_key"
                )
        if scope["method"] == "POST" and self.requests > limits.REQUESTS:
            raise RequestError(f"{limits.REQUESTS} requests are under way", None, 429, "rate_limit_exceeded")

    def _allowance(self, scope: Scope, headers: Headers) -> Allowance:
        if is_multipart(headers) if self._takes_files else scope["path"].startswith(_LARGE_PATHS):
            return Allowance(limits.LARGE_BODY_BYTES, limits.LARGE_BODY_SECONDS)
        return Allowance(limits.BODY_BYTES, limits.BODY_SECONDS)

    async def _handle(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """The handler is cancelled if its client disconnects."""
        messages = asyncio.Queue[Message]()
        messages.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self.app(scope, messages.get, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            handler.cancel()
        with suppress(asyncio.CancelledError):
            await handler


def _name(host: str) -> str:
    with suppress(ValueError):
        return (urlsplit(f"//{host}").hostname or "") * ("@" not in host)
    return ""
