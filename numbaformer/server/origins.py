"""Which web pages may call the server: its own, and those of the origins that `--allow-origin` names."""

import re
from collections.abc import Collection, Iterable

from starlette.datastructures import Headers

from numbaformer.errors import InputError
from numbaformer.server.limits import RequestError

ANY = "*"

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def checked_origins(given: Iterable[str], has_key: bool) -> list[str]:
    """Each as a browser spells it."""
    origins = []
    for text in [given] if isinstance(given, str) else given:
        origin = text.lower().removesuffix("/")
        if origin == ANY and not has_key:
            raise InputError("--allow-origin '*' lets any web page call the model, so it needs an --api-key")
        if origin != ANY and not _ORIGIN.fullmatch(origin):
            wanted = "a scheme, a host and any port, such as http://localhost:5173"
            raise InputError(f"--allow-origin takes {wanted}, not {text!r}")
        origins.append(origin.removesuffix(_USUAL_PORTS.get(origin.partition(":")[0], "")))
    return origins


def check_origin(headers: Headers, allowed: Collection[str], has_key: bool) -> None:
    origin = headers.get("origin", "").lower()
    if "origin" not in headers or origin in allowed or ANY in allowed:
        return
    if not _is_own_page(origin, headers, has_key):
        message = (
            f"calls from another origin are not allowed, unless the server has --allow-origin {origin:.100}"
        )
        raise RequestError(message, status=403)


def _is_own_page(origin: str, headers: Headers, has_key: bool) -> bool:
    """A proxy may change the Host header, so an origin that differs from it can still be our own."""
    if origin.partition("://")[2] == headers.get("host", "").lower():
        return True
    if "sec-fetch-site" in headers:  # no script can set it, but browsers send it only over HTTPS or loopback
        return headers["sec-fetch-site"] == "same-origin"
    # Another origin's page cannot send a key unless a preflight request has been allowed.
    return has_key and "access-control-request-method" not in headers
