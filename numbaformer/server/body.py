"""A request's JSON object. Each field is obeyed, is known to change nothing, or is refused by name."""

from collections.abc import Mapping
from typing import Any, Self

from starlette.requests import Request

from numbaformer.files import parse_json
from numbaformer.server import limits
from numbaformer.server.limits import RequestError
from numbaformer.text.unicode import check_characters

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a string", list: "a list"}
_KINDS |= {dict: "an object"}


class Body:
    """A field that is null counts as absent."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.unread = {name: value for name, value in fields.items() if value is not None}

    @classmethod
    async def of(cls, request: Request) -> Self:
        if not isinstance(fields := parse_json(await request.body(), "the body"), dict):
            raise RequestError("the body must be a JSON object")
        return cls(fields)

    def take(
        self, name: str, kind: type, default: Any = None, within: tuple[float, float] | None = None
    ) -> Any:
        if (value := self.unread.pop(name, None)) is None:
            return default
        if type(value) not in ((int, float) if kind is float else (kind,)):
            raise RequestError(f"{name} must be {_KINDS[kind]}, not {value!r:.40}", name)
        if within and not within[0] <= value <= within[1]:
            raise RequestError(f"{name} must be from {within[0]:,} to {within[1]:,}, not {value!r:.40}", name)
        return value

    def require(self, name: str, kind: type) -> Any:
        if name not in self.unread:
            raise RequestError(f"{name} is required", name)
        return self.take(name, kind)

    def texts(self, name: str, most: int, required: bool = True) -> list[str]:
        """One string, or a list of them."""
        if isinstance(self.unread.get(name), str):
            self.unread[name] = [self.unread[name]]
        texts: list[str] = self.require(name, list) if required else self.take(name, list, [])
        if not required <= len(texts) <= most or not all(isinstance(text, str) for text in texts):
            raise RequestError(f"{name} must be a string, or a list of up to {most:,} strings", name)
        for text in texts:
            check_characters(text, name)
        return texts

    def stops(self) -> list[str]:
        stop = self.texts("stop", limits.STOPS, required=False)
        if not all(0 < len(text) <= limits.STOP_CHARACTERS for text in stop):
            raise RequestError(f"each stop must have from 1 to {limits.STOP_CHARACTERS} characters", "stop")
        return stop

    def finish(self, neutral: Mapping[str, tuple[Any, ...]] = {}, ignored: tuple[str, ...] = ()) -> None:
        """`neutral` has the values with which a field that we do not support changes nothing."""
        for name, value in self.unread.items():
            if name not in ignored and value not in neutral.get(name, ()):
                usual = f", except as {neutral[name][0]!r}" if name in neutral else ""
                raise RequestError(
                    f"{name:.80} is not supported{usual}", name[:80], code="unsupported_parameter"
                )
