"""What a task's stored fields must be told, where an earlier release wrote them."""

from typing import Any


def upgraded_fields(description: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = description["task_config"]
    if "format_version" not in description:
        return fields
    if description["task"] == "embed" and fields.get("default_prompt"):
        return {"default_fills_in": True, **fields}  # one that does not say was trained with it
    return fields
