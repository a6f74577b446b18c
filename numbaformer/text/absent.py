"""What stands in the place of a tokenizer, for a model whose inputs are not text."""

import os
from typing import Any, NoReturn

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer


class NoTokenizer(Tokenizer):
    """It has no tokens and no file, and it refuses whatever is asked of it that needs a vocabulary."""

    def __init__(self) -> None:
        self.specification = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return NoTokenizer, ()

    @property
    def vocab_size(self) -> int:
        return 0

    def save(self, path: str | os.PathLike[str]) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError("this model reads no text, so it has no tokenizer")
