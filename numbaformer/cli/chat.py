"""`numbaformer chat`."""

import contextlib
import logging
import sys
from typing import Annotated, Any

from numbaformer.cli.options import (
    RUNNING,
    MaxNewTokens,
    ModelFolder,
    TemplateVariables,
    declared,
    given,
    open_model,
    option,
    parse_variables,
    read_structure,
    with_options,
)
from numbaformer.errors import InputError
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.structured_options import StructuredOptions

log = logging.getLogger(__name__)

# A terminal would obey these characters.
_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "\ufffd")
_SAMPLING = declared(
    SamplingParameters,
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
)


@with_options(_SAMPLING, declared(StructuredOptions), RUNNING)
def chat(
    model: ModelFolder,
    system: Annotated[str | None, option("TEXT", "The system message. [default: the template's]")] = None,
    max_new_tokens: MaxNewTokens = None,
    template_variables: TemplateVariables = None,
    **options: Any,
) -> None:
    """Talk with a chat model. Each line is a turn, and the KV cache is kept between turns."""
    from numbaformer.data.lines import stream_lines

    read_structure(options)
    pipe = open_model(model, options)
    opening = [{"role": "system", "content": system}] if system else []
    messages, is_typed = list(opening), sys.stdin.isatty()
    variables = parse_variables(template_variables)
    options = given(max_new_tokens=max_new_tokens, template_variables=variables, **options)
    pipe.check_can_chat()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` its line editing.
        log.info(
            "Type a message and press Enter. /clear starts afresh, Ctrl-C stops an answer, and /exit ends."
        )
    source: Any = sys.stdin.buffer
    piped = (line for block in stream_lines(source, "the input", None) for line in block)
    for text in map(str.strip, iter(_typed, None) if is_typed else piped):
        if text == "/exit":
            return
        if text == "/clear":
            messages = list(opening)
        elif text:
            messages = pipe.within_context([*messages, {"role": "user", "content": text}], variables)
            try:
                messages.append({"role": "assistant", "content": _answer(pipe, messages, options, is_typed)})
            except InputError as error:
                if not is_typed:
                    raise
                log.warning(f"{error}.")
                messages.pop()


def _typed() -> Any:
    try:
        return input("> ")
    except EOFError:
        return None


def _answer(pipe: Any, messages: list[dict[str, str]], options: dict[str, Any], is_typed: bool) -> str:
    answer = ""
    with contextlib.suppress(KeyboardInterrupt) if is_typed else contextlib.nullcontext():
        for piece in pipe.chat(messages, stream=True, **options):
            answer += piece
            print(piece.translate(_CONTROLS) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)
    return answer
