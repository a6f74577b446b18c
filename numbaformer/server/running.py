"""Listening, and stopping."""

import asyncio
import logging
import re
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import uvicorn

from numbaformer.errors import InputError
from numbaformer.notices import unlogged_tasks
from numbaformer.pipeline import load
from numbaformer.pretrained.hub import is_hub_name
from numbaformer.server.app import make_app, warm_up
from numbaformer.server.guard import is_loopback
from numbaformer.server.origins import checked_origins
from numbaformer.server.service import Service

log = logging.getLogger(__name__)

_LAST_SECONDS = 600  # for the requests under way, once it is told to stop


def serve(
    model: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    allow_origin: Sequence[str] = (),
    split_long_inputs: bool = False,
    **loading: Any,
) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests under way are finished."""
    if api_key is not None and not re.fullmatch("[!-~]+( +[!-~]+)*", api_key):
        raise InputError("the API key must be printable ASCII, with no space at either end")
    if not api_key and not is_loopback(host):
        raise InputError(f"other machines could reach {host or 'every address'}, so it needs an --api-key")
    origins = checked_origins(allow_origin, has_key=bool(api_key))
    with _bound(host, port) as listener:
        name = model if is_hub_name(model) else Path(model).resolve().name
        service = Service(load(model, **loading), name, split_long_inputs)
        with unlogged_tasks(), closing(service):  # a client gets notices in place of their warnings
            asyncio.run(warm_up(service))
            options: dict[str, Any] = {"log_level": "error", "access_log": False, "server_header": False}
            options |= {"lifespan": "off", "ws": "none", "proxy_headers": False}
            app = make_app(service, api_key, origins)
            server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_LAST_SECONDS, **options))
            # uvicorn raises its signal again when it has stopped.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            with _explained(host, port):
                _reuse_address(listener)
                listener.listen(2048)
            address = f"[{host}]" if ":" in host else host
            log.info(f"Serving {service.name} at http://{address}:{listener.getsockname()[1]}")
            server.run([listener])


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """A port that is taken is found out before the slow work. It accepts nothing until the model is ready."""
    with _explained(host, port):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    with listener:
        with _explained(host, port):
            # Two servers that both reuse the address could both bind to it, until one of them listens.
            try:
                listener.bind((host, port))
            except OSError:
                _reuse_address(listener)
                listener.bind((host, port))
        yield listener


def _reuse_address(listener: socket.socket) -> None:
    """The closed connections of a server that has just stopped then do not hold the port."""
    if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows it would let two servers share the port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:  # also a port out of range, and a name that is none
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot listen on port {port} of {host}: {cause}. Choose another --port or --host"
        ) from None
