"""Rewrites what the manual takes from the code and from the benchmarks: `python docs/refresh.py`.

That is options.md, the line numbers in every link whose text names a function or a class, and the tables
that bench/tables makes of bench/results.
"""

import ast
import re
import sys
from pathlib import Path

from typer.main import get_command

from numbaformer.cli import _app

DOCS = Path(__file__).parent
sys.path.append(str(DOCS.parent))  # for bench/, which is not installed
LINK = re.compile(r"\[`([\w.]+)`\]\(([^)#]+\.py)#L[-L\d]*\)")
HEAD = """# Options

This page is each command's `--help`, written by [refresh.py](refresh.py). An option of `train` is also a
Python keyword and a TOML key, with `_` for `-` (and in Python, `from_`). [Commands](commands.md) and
[Training](training.md) explain them.
"""


def sections(group, context, prefix=""):
    for name, command in group.commands.items():
        own = type(context)(command, parent=context, info_name=name)
        if hasattr(command, "commands"):
            yield from sections(command, own, f"{name} ")
            continue
        records = filter(None, (parameter.get_help_record(own) for parameter in command.params))
        rows = [
            " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in (f"`{a.split(' <')[0]}`", b))
            for a, b in records
        ]
        table = "".join(f"| {row} |\n" for row in ("Argument | Meaning", "--- | ---", *rows))
        yield f"\n## {prefix}{name}\n\n{command.help.splitlines()[0]}\n\n{table}"


def with_lines(page):
    def link(found):
        node = ast.parse((page.parent / found[2]).read_text("utf-8"))
        for name in found[1].split("."):
            [node] = [each for each in node.body if getattr(each, "name", None) == name]
        return f"[`{found[1]}`]({found[2]}#L{node.lineno}-L{node.end_lineno})"

    return LINK.sub(link, page.read_text("utf-8"))


def pages():
    """Each page, with what it should hold."""
    from bench.tables import with_tables

    group = get_command(_app)
    options = HEAD + "".join(sections(group, group.context_class(group)))
    return {page: with_tables(with_lines(page)) for page in DOCS.glob("*.md")} | {
        DOCS / "options.md": options
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
