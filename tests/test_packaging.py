"""An install from the clone holds every package. An editable one would hide a missing entry."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    folders = {file.parent.relative_to(ROOT) for file in (ROOT / "numbaformer").rglob("__init__.py")}
    assert set(listed) == {".".join(folder.parts) for folder in folders} | {"numbaformer.export"}
