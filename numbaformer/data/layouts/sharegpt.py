"""Turns in other words than OpenAI's: ShareGPT's, Gemini's, and the exchanges of Firefly and XTuner."""

from collections.abc import Mapping
from typing import Any

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_SPEAKERS, _CONTENTS = ("role", "from", "speaker"), ("content", "value", "text", "parts")
_EXCHANGE = {"system": "system", "human": "user", "user": "user", "input": "user"}
_EXCHANGE |= dict.fromkeys(("assistant", "gpt", "bot", "output"), "assistant")


def as_messages(turn: Any) -> list[Any]:
    """The message that a turn is, or the two or three of an exchange."""
    if not isinstance(turn, Mapping):
        return [turn]
    if not (speaker := next((key for key in _SPEAKERS if turn.get(key)), None)):
        others = {key: value for key, value in turn.items() if key not in _EXCHANGE}
        spoken = [(role, turn[key]) for key, role in _EXCHANGE.items() if turn.get(key) is not None]
        spoken = [(role, text) for role, text in spoken if text or role != "system"]
        return [{**others, "role": role, "content": text} for role, text in spoken] or [turn]
    role = str(turn[speaker]).strip().casefold()
    content = next((turn[key] for key in _CONTENTS if turn.get(key) is not None), None)
    others = {key: value for key, value in turn.items() if key not in (*_SPEAKERS, *_CONTENTS)}
    return [{**others, "role": _ROLES.get(role, role), "content": content}]
