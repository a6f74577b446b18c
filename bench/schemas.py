"""Seeded JSON Schemas of the kind that programs ask for, each with a prompt. Every value has a bound."""

import json
import random
from typing import Any

_THINGS = [
    "person",
    "restaurant",
    "book",
    "city",
    "product",
    "film",
    "invoice",
    "recipe",
    "flight",
    "patient",
    "company",
    "song",
]
_TEXTS = [
    "name",
    "title",
    "author",
    "address",
    "summary",
    "description",
    "category",
    "country",
    "owner",
    "comment",
    "名称",
    "城市",
]
_COUNTS = ["age", "year", "quantity", "rating", "floor", "pages", "visitors", "stock"]
_AMOUNTS = ["price", "weight", "distance", "score"]
_FLAGS = ["is_open", "in_stock", "verified", "family_friendly"]
_KINDS = {
    "status": ["new", "in progress", "done"],
    "size": ["small", "medium", "large"],
    "currency": ["USD", "EUR", "人民币"],
    "priority": [1, 2, 3],
}
_FORMATTED = {
    "date": {"type": "string", "format": "date"},
    "id": {"type": "string", "format": "uuid"},
    "postcode": {"type": "string", "pattern": "^[A-Z]{2}[0-9]{3,5}$"},
    "phone": {"type": "string", "pattern": r"^\+\d{2} \d{6,9}$"},
}
_LISTS = ["tags", "keywords", "items", "members"]
_PARTS = ["details", "contact", "location", "origin"]


def random_case(seed: int) -> tuple[dict[str, Any], str]:
    rng = random.Random(seed)
    schema = _object(rng, rng.randint(3, 7), depth=0)
    keys = json.dumps(list(schema["properties"]), ensure_ascii=False)
    return schema, f"Invent a {rng.choice(_THINGS)}, and describe it as a JSON object with the keys {keys}."


def _object(rng: random.Random, count: int, depth: int) -> dict[str, Any]:
    properties = dict(_field(rng, depth) for _ in range(count))
    required = [key for key in properties if rng.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _field(rng: random.Random, depth: int) -> tuple[str, dict[str, Any]]:
    text = {"type": "string", "maxLength": rng.choice([20, 40, 80])}
    fields = [(rng.choice(_TEXTS), text)] * 3 + [
        (rng.choice(_TEXTS), {"anyOf": [text, {"type": "null"}]}),
        (rng.choice(_COUNTS), {"type": "integer", "minimum": 0, "maximum": rng.choice([5, 120, 9999])}),
        (rng.choice(_AMOUNTS), {"type": "number", "minimum": 0, "maximum": 1000, "multipleOf": 0.25}),
        (rng.choice(_FLAGS), {"type": "boolean"}),
        (kind := rng.choice(list(_KINDS)), {"enum": _KINDS[kind]}),
        rng.choice(list(_FORMATTED.items())),
        (rng.choice(_LISTS), {"type": "array", "items": text, "minItems": 1, "maxItems": 3}),
    ]
    if depth == 0:
        part = _object(rng, rng.randint(2, 3), depth + 1)
        fields += [
            (rng.choice(_PARTS), part),
            (rng.choice(_LISTS), {"type": "array", "items": part, "maxItems": 2}),
        ]
    return rng.choice(fields)
