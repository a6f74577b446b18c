"""Reading requests' bodies, within limits on their size and time, and on the memory that they all hold."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.types import Receive

from numbaformer.errors import InputError
from numbaformer.files import parse_json
from numbaformer.server import limits
from numbaformer.server.limits import RequestError


class Allowance(NamedTuple):
    """For a request's body."""

    size: int
    seconds: int

    def check(self, size: int) -> None:
        if size > self.size:
            raise RequestError(f"the body is over the limit of {self.size:,} bytes", status=413)


class Bodies:
    """A body's bytes count as held from when they are announced until its client is answered."""

    def __init__(self) -> None:
        self._held_bytes = 0

    async def read(
        self, receive: Receive, announced: int, allowance: Allowance, on_leaving: list[Callable[[], Any]]
    ) -> bytes | None:
        """None if the client has gone."""
        body, own = bytearray(), 0

        def hold(size: int) -> None:
            nonlocal own
            allowance.check(size)
            more = max(0, size - own)
            if self._held_bytes + more > limits.HELD_BYTES:
                raise RequestError("too many large requests are under way", None, 429, "rate_limit_exceeded")
            self._held_bytes += more
            own += more

        def release() -> None:
            self._held_bytes -= own

        on_leaving.append(release)
        hold(announced)
        try:
            async with asyncio.timeout(allowance.seconds):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    hold(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            cause = f"the body took over {allowance.seconds} seconds to arrive"
            raise RequestError(cause, status=408) from None
        return None


def parse_body(body: bytes) -> Any:
    """A short value takes far more memory than its text does, so their number is limited too."""
    if len(body) > 2 * limits.VALUES and _has_too_many_values(body):
        raise InputError(f"the body holds over {limits.VALUES:,} JSON values")
    return parse_json(body, "the body")


def _has_too_many_values(body: bytes) -> bool:
    """Nearly every value follows a comma or an opening bracket that lies outside the strings."""
    if b"\0" in body:  # it is UTF-16 or UTF-32, whose strings cannot be told in this way
        raise InputError("a body of this size must be in UTF-8")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * limits.VALUES:
        return True
    outside = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside.count, (b",", b"[", b"{"))) > limits.VALUES
