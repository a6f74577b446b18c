"""`numbaformer serve`."""

from importlib.util import find_spec
from typing import Annotated, Any

import typer

from numbaformer.cli.options import RUNNING, ModelFolder, given, with_options
from numbaformer.errors import InputError


@with_options(RUNNING)
def serve(
    model: ModelFolder,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="NUMBAFORMER_API_KEY",
            show_envvar=False,
            help="What clients must send. [default: $NUMBAFORMER_API_KEY, or none]",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN",
            help="Let this origin's web pages call the server. It may be repeated. [default: none]",
        ),
    ] = None,
    split_long_inputs: Annotated[
        bool,
        typer.Option(
            "--split-long-inputs", help="Embed an input that is too long as the mean of its passages."
        ),
    ] = False,
    **options: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's API and a page to try it on."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise InputError(
            'serve needs FastAPI, uvicorn and python-multipart: pip install "numbaformer[serve]"'
        )
    from numbaformer import server

    server.serve(model, host, port, api_key, allow_origin or (), split_long_inputs, **given(**options))
