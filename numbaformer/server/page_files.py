"""The page's files. Each has a path of its own, so no request can name another file."""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

from fastapi import APIRouter, Request
from starlette.responses import Response

# Not from `mimetypes`, which on Windows may call a script plain text.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

# Nothing is inline or from another host, and no text can become markup. A chosen file is shown as a blob.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' blob:; media-src blob:; object-src 'none'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


def _walk(folder: Traversable, path: str) -> Iterator[tuple[str, Traversable]]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _walk(each, f"{path}/{each.name}")
        elif PurePath(each.name).suffix in _TYPES:
            yield f"{path}/{each.name}", each


FILES = dict(_walk(files(__package__) / "page", ""))
FILES["/"] = FILES["/index.html"]

router = APIRouter(include_in_schema=False)


async def _send(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return Response(file.read_bytes(), media_type=_TYPES[PurePath(file.name).suffix])


for path in FILES:
    router.get(path)(_send)
