"""From a JSON Schema to a rule of a grammar. What the grammar could not enforce is refused by name."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from numbaformer.files import parse_json
from numbaformer.inference.grammar import GrammarError, import_llguidance, refusal
from numbaformer.text.json_style import JsonStyle

JsonSchema: TypeAlias = dict[str, Any] | str | type  # or its text, or a pydantic model's class

MOST_CHARACTERS, MOST_DEPTH = 100_000, 32
_MOST_REFERRED = 600  # levels. llguidance follows references by recursion, with some 7 KB of stack a level

# Keywords, by what they hold.
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_VALUES = {
    *("type", "enum", "const", "$ref", "$id", "$anchor", "$schema"),
    *("required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANNOTATIONS = {  # which no answer can violate. Nor can it any that begins with "x-"
    *("title", "description", "default", "examples", "example", "$comment", "deprecated"),
    *("readOnly", "writeOnly", "discriminator", "nullable", "propertyOrdering", "strict"),
    *("contentEncoding", "contentMediaType"),
}

# llguidance's options for each way of laying JSON out. None lets a model pad it without end.
_SPACINGS: dict[str, dict[str, Any]] = {
    "spaced": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False},
    "compact": {"item_separator": ",", "key_separator": ":", "whitespace_flexible": False},
    "indented": {"item_separator": ", ?", "key_separator": ": ", "whitespace_pattern": r"\r?\n[ \t]{0,64}"},
}


class Schema(NamedTuple):
    """One that has passed its checks."""

    text: str  # in JSON, with no annotations

    def rule(self, spacing: str = "spaced", style: JsonStyle | None = None) -> str:
        """An expression of Lark. Keys come in the schema's order, unless the `style` knows another."""
        schema = json.loads(self.text)
        parts = list(_parts(schema))
        # An object could otherwise take any further key, which a small model is quick to invent.
        if not any(map(_merges, parts)):
            for part in filter(_lists_its_keys, parts):
                part["additionalProperties"] = False
        for part in parts:
            if style and "properties" in part:
                keys = style.ordered(part["properties"])
                part["properties"] = {key: part["properties"][key] for key in keys}
        schema["x-guidance"] = {**_SPACINGS[spacing], "json_allow_general_unicode_escapes": True}
        return f"%json {json.dumps(schema)}"

    def literals(self) -> Iterator[str]:
        """Texts that an answer may have to spell."""
        for part in _parts(json.loads(self.text)):
            if "properties" in part or part.get("type") == "object":
                yield '{"":,}'
            if "items" in part or part.get("type") == "array":
                yield "[,]"
            values = [*part.get("properties", ()), *part.get("enum", ())]
            if "const" in part:
                values.append(part["const"])
            if part.get("type") == "boolean":
                values += [True, False]
            yield from (json.dumps(value, ensure_ascii=False) for value in values)


def json_rule(schema: Any, name: str = "the schema") -> str:
    """An expression of Lark for JSON on one line, as `json.dumps` writes it."""
    return checked_schema(schema, name).rule()


def checked_schema(schema: Any, name: str = "the schema") -> Schema:
    """From any `JsonSchema`. A text is never taken for a path, since a server's client may have sent it."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, dict | bool | str):
        raise GrammarError(f"{name} must be a JSON Schema or a pydantic model's class, not {schema!r:.80}")
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"{name} is not JSON: {error}") from None
    if len(text) > MOST_CHARACTERS:
        raise GrammarError(f"{name} has {len(text):,} characters, and may have {MOST_CHARACTERS:,}")
    return _checked(text, name)


@lru_cache(32)
def _checked(text: str, name: str) -> Schema:
    try:
        schema = _cleaned(parse_json(text, name), name, "#", 0)
    except ValueError as error:
        raise GrammarError(str(error)) from None
    if schema is False:
        raise GrammarError(f"{name} is false, which no answer matches")
    depths = dict(sorted(_references(schema, 1)))  # the deepest use of each
    if sum(depths.values()) > _MOST_REFERRED:
        raise GrammarError(
            f"{name} has too many definitions: the depths of its {len(depths):,} different $refs add up to "
            f"{sum(depths.values()):,}, and the limit is {_MOST_REFERRED}"
        )
    for part in list(_parts(schema)):
        if "anyOf" not in part and _is_tagged(part.get("oneOf"), schema):
            part["anyOf"] = part.pop("oneOf")
    text = json.dumps({} if schema is True else schema)

    matcher = import_llguidance().LLMatcher
    is_error, messages = matcher.validate_grammar_with_warnings(
        matcher.grammar_from_lark(f"start: %json {text}")
    )
    if is_error or messages:
        raise refusal(name, messages[0])
    return Schema(text)


def _cleaned(schema: Any, name: str, place: str, depth: int) -> Any:
    """Without its annotations. `place` is its JSON pointer."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise GrammarError(f"{name} has {schema!r:.40} at {place:.200}, where there should be a schema")
    if depth > MOST_DEPTH:
        raise GrammarError(f"{name} is nested more than {MOST_DEPTH} deep, at {place:.200}")

    def inner(part: Any, *steps: object) -> Any:
        return _cleaned(part, name, "/".join([place, *map(str, steps)]), depth + 1)

    found = {}
    for keyword, value in schema.items():
        if keyword in _ANNOTATIONS or keyword.startswith("x-") or (keyword, value) == ("uniqueItems", False):
            continue
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            value = {key: inner(part, keyword, key) for key, part in value.items()}
        elif keyword in _SCHEMAS and isinstance(value, list):
            value = [inner(part, keyword, i) for i, part in enumerate(value)]
        elif keyword in _SCHEMAS | _SCHEMAS_BY_NAME:
            value = inner(value, keyword)
        elif keyword not in _VALUES:
            raise GrammarError(
                f"{name} has the keyword {keyword!r:.60} at {place:.200}, which is not supported"
            )
        elif keyword == "$ref" and not str(value).startswith("#"):
            raise GrammarError(
                f"{name} has a $ref to {value!r:.200}, outside itself. Nothing is fetched: put that in $defs"
            )
        found[keyword] = value
    return found


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema, and each one inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMAS:
                yield from _parts(value)
            elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from _parts(list(value.values()))


def _references(value: Any, depth: int) -> Iterator[tuple[str, int]]:
    """Each $ref, with its depth in the JSON. One may lead anywhere, even into a constant."""
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"], depth
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _references(part, depth + 1)


def _is_tagged(union: Any, root: dict[str, Any]) -> bool:
    """Whether a required key tells these objects apart, as in pydantic. llguidance would follow no $ref."""
    try:
        members = [root["$defs"][each["$ref"].removeprefix("#/$defs/")] for each in union]
        for key in set.intersection(*(set(each["required"]) for each in members)):
            tags = {each["properties"][key].get("const") for each in members if each["type"] == "object"}
            if len(tags - {None}) == len(members):
                return True
    except (AttributeError, KeyError, TypeError):  # it has some other shape
        pass
    return False


def _merges(schema: dict[str, Any]) -> bool:
    """Whether it makes one value match several schemas, each of which may list keys of its own."""
    count = len(schema.get("allOf", ())) + sum(keyword in schema for keyword in ("anyOf", "oneOf", "$ref"))
    has_keys = any(keyword in schema for keyword in ("properties", "required", "items", "enum", "const"))
    return count + has_keys > 1


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    if any(keyword in schema for keyword in ("additionalProperties", "patternProperties", "minProperties")):
        return False
    return "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"])
