"""Tokens' log-probabilities, in the two shapes that OpenAI's API has."""

from typing import Any

from numbaformer.server.answers import Answer
from numbaformer.text.tokenizer import Tokenizer


class Spelling:
    """The bytes of each token. A control token has its name."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = tokenizer.token_bytes
        self._names = {index: name.encode() for name, index in tokenizer.special_tokens.items()}

    def bytes_of(self, token: int) -> bytes:
        if token >= len(self._bytes):  # a model may have more outputs than its vocabulary has tokens
            return b""
        return self._names.get(token, self._bytes[token])

    def text_of(self, token: int) -> str:
        """A part of a character is written with escapes, as in \\xe4."""
        return self.bytes_of(token).decode(errors="backslashreplace")


def chat_logprobs(spelling: Spelling, answer: Answer, tokens: slice) -> dict[str, Any]:
    def entry(token: int, log_prob: float) -> dict[str, Any]:
        return {
            "token": spelling.text_of(token),
            "logprob": log_prob,
            "bytes": list(spelling.bytes_of(token)),
        }

    content = [
        {**entry(each.token, each.log_prob), "top_logprobs": [entry(*other) for other in each.top]}
        for each in answer.request.logprobs[tokens]
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(spelling: Spelling, answer: Answer, tokens: slice) -> dict[str, Any]:
    """As OpenAI's do, the alternatives include the chosen token, and the offsets count the prompt."""
    chosen = answer.request.logprobs[tokens]
    top = [[*each.top, (each.token, each.log_prob)] for each in chosen]
    return {
        "tokens": [spelling.text_of(each.token) for each in chosen],
        "token_logprobs": [each.log_prob for each in chosen],
        "top_logprobs": [{spelling.text_of(token): log_prob for token, log_prob in own} for own in top],
        "text_offset": [len(answer.text) + offset for offset in answer.offsets[tokens]],
    }
