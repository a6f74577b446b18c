"""The options that hold what a model writes to a form."""

from dataclasses import dataclass

from numbaformer.options import TEXT, Options, option


@dataclass(frozen=True)
class StructuredOptions(Options):
    schema: str | None = option(TEXT, None, "Write JSON that matches the JSON Schema in this file.", "FILE")
    regex: str | None = option(TEXT, None, "Write a text that matches this pattern as a whole.", "PATTERN")
    choices: str | None = option(
        TEXT, None, """Write one of these texts. If any has a comma, give JSON: '["a, b", "c"]'.""", "A,B"
    )


OPTIONS = StructuredOptions
