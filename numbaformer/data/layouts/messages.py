"""Lists of messages, as OpenAI, TRL and their kin write them, with any weights on their answers."""

from collections.abc import Mapping
from typing import Any

from numbaformer.data import names
from numbaformer.data.columns import FLAGS, as_turns
from numbaformer.data.doubts import VERDICT
from numbaformer.data.labels import label_key
from numbaformer.data.layouts import Columns, ToolLayout, sharegpt, tool_calls
from numbaformer.data.table import CellError, cell_text

_WEIGHTS = "weight", "loss_weight", "loss", "loss_mask", "train", "training", "label"
_RATINGS = f"{VERDICT}|score|rating|feedback|mask(ed)?"


def as_messages(turns: list[Any]) -> list[Any]:
    """Each with a `role` and a `content`. One that says whether to learn it has a `weight` of 0 or 1."""
    messages = [each for turn in turns for each in sharegpt.as_messages(turn)]
    return list(map(_message, tool_calls.with_tool_calls(messages)))


def _message(message: Any) -> Any:
    if not isinstance(message, Mapping):
        return message
    found = {key: value for key, value in message.items() if key not in _WEIGHTS and value is not None}
    content = found.get("content")
    if isinstance(content, list):
        found["content"] = [_part(part) for part in content]
    elif isinstance(content, dict):
        found["content"] = cell_text(content)
    if str(found.get("role")).casefold() != "assistant":
        return found
    for key, value in found.items():
        if names.matches(_RATINGS, key):
            raise CellError(f"an answer with {key} = {value!r:.40}", ", which may say whether to learn it")
    for key in _WEIGHTS:
        if (weight := message.get(key)) is not None:
            if (is_learned := FLAGS.get(label_key(str(weight)))) is None:
                raise CellError(f"an answer with {key} = {weight!r:.40}", ", but only 0 and 1 can be obeyed")
            found["weight"] = min(int(is_learned), found.get("weight", 1))
    return found


def _part(part: Any) -> Any:
    match part:
        case str(text) | {"type": "text", "value": str(text)} | {"type": "text", "content": str(text)}:
            return {"type": "text", "text": text}
    return part


def _recognise(columns: Columns) -> set[str] | None:
    """Many sets repeat the first question beside its conversation."""
    if "prompt" not in columns or "messages" not in columns or columns["prompt"].holds_turns:
        return None
    for prompt, cell in zip(columns["prompt"].cells[:100], columns["messages"].cells, strict=False):
        contents = [cell_text(turn.get("content")).strip() for turn in as_turns(cell) or ()]
        if cell_text(prompt).strip() not in contents:
            return None
    return {"prompt"}


REPEATED_PROMPT = ToolLayout("messages that repeat the prompt", _recognise, lambda record: [record])
