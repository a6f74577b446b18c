"""Finding out that a text is too long, without the time and the memory that tokenising it all would take."""

from numbaformer.inference.truncation import most_characters
from numbaformer.server import limits
from numbaformer.server.limits import RequestError
from numbaformer.tasks.base import Task

_PART = 4096  # characters
_TOKENS_A_CUT = 128  # a cut may add this many, as when WordPiece spells both halves of one long unknown word


def is_oversized(task: Task, text: str) -> bool:
    """A text that passes may still be a little too long for the model, but it is cheap to tokenise."""
    return len(text) > most_characters(task) or _has_too_many_tokens(task, text)


def refuse_oversized(task: Task, text: str, name: str, param: str) -> None:
    if is_oversized(task, text):
        raise too_long(task, name, param)


def check_repeated(text: str, times: int, name: str, most: int = limits.CHARACTERS) -> None:
    """What is read again with each text would let a small body ask for much work."""
    if len(text) * times > most:
        raise RequestError(f"{name} is too long for so many texts: it is read with each of them", name)


def too_long(task: Task, name: str, param: str) -> RequestError:
    message = f"{name} is too long for the model's context of {task.max_length:,} tokens"
    return RequestError(message, param, code="context_length_exceeded")


def _has_too_many_tokens(task: Task, text: str) -> bool:
    """It counts a part at a time, and stops at the limit. In a chat's layout, a control token is one."""
    if len(text) <= max(_PART, task.max_length):
        return False
    fewest = 0
    for start in range(0, len(text), _PART):
        ids = task.tokenizer.encode_with_control_tokens(text[start : start + _PART])
        fewest += max(0, len(ids) - _TOKENS_A_CUT)
        if fewest > task.max_length:
            return True
    return False
