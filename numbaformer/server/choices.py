"""How each of the two paths of completions writes a choice, whole and as the chunks of a stream."""

from typing import Any

from numbaformer.server.answers import Answer, Piece
from numbaformer.server.logprobs import Spelling, chat_logprobs, completion_logprobs
from numbaformer.text.replies import Delta, whole_message

Choice = dict[str, Any]  # without its index


class TextChoices:
    """Those of `/v1/completions`. They have log-probabilities if there is a `spelling`."""

    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    _logprobs = staticmethod(completion_logprobs)

    def __init__(self, spelling: Spelling | None, has_ids: bool) -> None:
        self.spelling, self._has_ids = spelling, has_ids

    def whole(self, answer: Answer, piece: Piece) -> Choice:
        return self._message(piece.deltas) | self._tokens(answer, piece.tokens) | _end(answer)

    def opening(self, answer: Answer) -> list[Choice]:
        return []

    def chunks(self, answer: Answer, piece: Piece) -> list[Choice]:
        """One for each delta, with the tokens in the first. Tokens that wrote no text get an empty delta."""
        if not piece.deltas and piece.tokens.start == piece.tokens.stop:
            return []
        first, *others = piece.deltas or [{}]
        return [self._chunk(answer, first, piece.tokens), *(self._chunk(answer, each) for each in others)]

    def closing(self, answer: Answer) -> Choice:
        return self._chunk(answer, {}) | _end(answer)

    def _chunk(self, answer: Answer, delta: Delta, tokens: slice | None = None) -> Choice:
        return {**self._delta(delta), **self._tokens(answer, tokens), "finish_reason": None}

    def _message(self, deltas: list[Delta]) -> Choice:
        return {"text": whole_message(deltas)["content"]}

    def _delta(self, delta: Delta) -> Choice:
        return {"text": delta.get("content", "")}

    def _tokens(self, answer: Answer, tokens: slice | None) -> Choice:
        fields: Choice = {"logprobs": None}
        if self.spelling and tokens:
            fields["logprobs"] = self._logprobs(self.spelling, answer, tokens)
        if self._has_ids:
            fields["token_ids"] = answer.request.tokens[tokens] if tokens else []
        return fields


class ChatChoices(TextChoices):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _logprobs = staticmethod(chat_logprobs)

    def opening(self, answer: Answer) -> list[Choice]:
        return [self._chunk(answer, {"role": "assistant", "content": ""})]

    def _message(self, deltas: list[Delta]) -> Choice:
        return {"message": {**whole_message(deltas), "refusal": None}}

    def _delta(self, delta: Delta) -> Choice:
        return {"delta": delta}


def _end(answer: Answer) -> Choice:
    return {"finish_reason": answer.finish_reason, **answer.details}
