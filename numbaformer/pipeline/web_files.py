"""A static site that runs a model in the browser: the server's page, with another back end behind it.

`model.json` is what that back end reads first. It lists the other files, and holds the task's settings.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from numbaformer.errors import InputError
from numbaformer.files import FilePath, staged_folder
from numbaformer.pipeline.web_libraries import ALWAYS, PACKAGES, Package, fetch_libraries
from numbaformer.pipeline.web_tokenizer import web_specification, web_vocabulary
from numbaformer.tasks.base import Task, WebTask

if TYPE_CHECKING:
    from numbaformer.export.exporter import Described

_PACKAGE = Path(__file__).parents[1]
_PAGE, _BACK_END = _PACKAGE / "server/page", _PACKAGE / "web"
_PART = 16 << 20  # bytes. Some hosts take no file over 25 MiB, and browsers keep no large one in their caches

_CHARSET = '<meta charset="utf-8">'
_POLICY = (
    "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'"
)
_HEAD = f"""{_CHARSET}
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<script src="unserved.js"></script>"""

_README = """\
# {name}

This folder is a web page that runs a model in the visitor's browser. Copy all of it to any file host.
To try it, run this in the folder and open http://localhost:8000:

```sh
python -m http.server --bind 127.0.0.1
```

The page asks no other host for anything, and what a visitor types stays in the browser. Anyone who can
open the page can download the model.

numbaformer wrote it. `vendor/` holds parts of these packages, each with its licence: {packages}.
"""


def write_web_files(
    folder: Path,
    task: Task,
    described: "Described",
    int8: bool,
    int4: bool,
    name: str | None,
    runtime: FilePath | None,
) -> None:
    from numbaformer.export.browser import check_fits_browser, write_browser_graphs
    from numbaformer.export.runner import DATA

    web = _web_task(task)
    tokenizer = web.tokenizer or task.tokenizer
    specification = web_specification(tokenizer)
    check_fits_browser(described.model, int8, int4)
    if not isinstance(name := name or folder.resolve().name, str):
        raise InputError(f"name must be text, not {name!r:.40}")
    packages = [PACKAGES[each] for each in (*ALWAYS, *web.libraries)]

    with staged_folder(folder) as staging:
        _write_page(staging, name, packages)
        files = _write_libraries(staging, packages, runtime)
        (staging / "model").mkdir()
        files["tokenizer"] = [_write_part(staging, "tokenizer", ".json", _as_json(specification))]
        with tempfile.TemporaryDirectory(dir=staging.parent) as scratch:
            graphs = write_browser_graphs(described, Path(scratch), int8, int4)
            for role, path in {**graphs, "weights": Path(scratch, DATA)}.items():
                files[role] = list(_write_parts(staging, role, path))

        settings = {"texts_at_once": task.texts_at_once, **web.settings}
        description = {
            "model": _for_page(task, name),
            "script": web.script,
            "settings": {_camel_case(key): value for key, value in settings.items()},
            "vocabulary": web_vocabulary(tokenizer),
            "graphs": list(graphs),
            "files": files,
        }
        (staging / "model.json").write_bytes(_as_json(description))


def _web_task(task: Task) -> WebTask:
    """A user's subclass inherits our script, which knows nothing of what the subclass has changed."""
    if not type(task).__module__.startswith("numbaformer."):
        cause = f"the task {task.name} is your own Python code"
    elif not task.reads_text:
        cause = f"this model for the task {task.name} does not read text"
    elif web := task.web_task():
        return web
    else:
        cause = f"the task {task.name} has no script for a browser"
    raise InputError(f"a web page cannot run it, since {cause}: serve it, or export it as ONNX")


def _for_page(task: Task, name: str) -> dict[str, Any]:
    shape = {"texts": task.texts_at_once, "max_length": task.max_length, "view": task.view._asdict()}
    return {"id": name, **shape, "files": None, "attention": False, "local": True}


def _write_page(folder: Path, name: str, packages: list[Package]) -> None:
    """Only the contents are copied, since an installed file may be read-only."""
    for source in (_PAGE, _BACK_END):
        for path in filter(Path.is_file, source.rglob("*")):
            (copy := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    index = folder / "index.html"
    index.write_text(index.read_text("utf-8").replace(_CHARSET, _HEAD, 1), "utf-8")
    readme = _README.format(name=name, packages=", ".join(package.pinned for package in packages))
    (folder / "README.md").write_text(readme, "utf-8")


def _write_libraries(folder: Path, packages: list[Package], runtime: FilePath | None) -> dict[str, Any]:
    """Returns the WebAssembly files, which the back end fetches as it does the model's."""
    binaries = {}
    for place, contents in fetch_libraries(packages, None if runtime is None else Path(runtime)).items():
        (path := folder / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        if path.suffix == ".wasm":
            binaries[path.stem] = [{"path": place, "bytes": len(contents)}]
    return binaries


def _write_parts(folder: Path, role: str, path: Path) -> Iterator[dict[str, Any]]:
    """Many checkpoints were saved in bfloat16. The lower halves of their floats are 0, and are left out."""
    with path.open("rb") as file:
        for contents in iter(partial(file.read, _PART), b""):
            halves = np.frombuffer(contents, "<u2", len(contents) // 2)
            if len(contents) % 4 or halves[::2].any():
                yield _write_part(folder, role, ".bin", contents)
            else:
                yield _write_part(folder, role, ".bin", halves[1::2].tobytes()) | {"bfloat16": True}


def _write_part(folder: Path, role: str, suffix: str, contents: bytes) -> dict[str, Any]:
    """It is named by its contents, so that no cache can mix two exports' weights."""
    place = f"model/{role}-{hashlib.sha256(contents).hexdigest()[:16]}{suffix}"
    (folder / place).write_bytes(contents)
    return {"path": place, "bytes": len(contents)}


def _as_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _camel_case(name: str) -> str:
    return re.sub("_(.)", lambda found: found[1].upper(), name)
