"""No file outside tasks/ and the families' tables asks which task it has."""

import ast
import re
from pathlib import Path

import numbaformer
from numbaformer.tasks import all_tasks
from numbaformer.tasks.base import Task

PACKAGE = Path(numbaformer.__file__).parent
OURS = [kind for kind in all_tasks() if kind.__module__.startswith("numbaformer.")]
NAMES = {kind.name for kind in OURS}
# The demo and the estimators are a user's programs, and the examples are for users to type.
FOR_USERS = {"cli/demo.py", "cli/examples.py", "sklearn.py"}
# These are also an op, options, a message's role, and columns in other tools' files.
OTHER_MEANINGS = {
    "embed": ("ops/", "testing/"),
    "chat": ("server/", "pipeline/pipeline.py"),
    "score": ("data/",),
    "answer": ("data/", "server/"),
}


def shared_files(pattern="*.py"):
    for path in sorted([*PACKAGE.rglob(pattern), *(PACKAGE / "export").rglob(pattern)]):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith(("tasks/", "pretrained/families/")) and name not in FOR_USERS:
            yield name, path.read_text("utf-8")


def variants(kind):
    return {kind}.union(*map(variants, kind.__subclasses__()))


def faults(name, source):
    classes = {each for kind in OURS for each in variants(kind) if each.__module__.startswith("numbaformer.")}
    hidden = {kind.__name__ for kind in classes} | {kind.__module__ for kind in classes}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("numbaformer.tasks"):
            imported = [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
            yield from hidden.intersection([*imported, *(each.name for each in node.names)])
        elif isinstance(node, ast.Import):
            yield from hidden.intersection(each.name for each in node.names)
        elif isinstance(node, ast.Compare):
            constants = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            if re.search(r"\b(task|kind)(\.name)?\b", ast.unparse(node.left)):
                yield from NAMES & constants
        elif isinstance(node, ast.Constant) and node.value in NAMES:
            has_other_meaning = name.startswith(OTHER_MEANINGS.get(node.value, ()))
            if not has_other_meaning:
                yield node.value


def test_shared_code_names_no_task_and_no_tasks_class():
    assert [(name, fault) for name, source in shared_files() for fault in faults(name, source)] == []


def test_the_page_asks_for_a_view_and_not_for_a_task():
    scripts = dict(shared_files("*.js"))
    assert "server/page/main.js" in scripts
    assert [name for name in scripts if name.startswith("server/") and "model.task" in scripts[name]] == []


def test_the_search_finds_each_way_of_asking():
    for source in (
        "from numbaformer.tasks.tag import Window",
        "from numbaformer.tasks import mlm",
        "import numbaformer.tasks.embed",
        "if task.name == 'chat': pass",
        "HEADS = {'classify': 1}",
    ):
        assert list(faults("server/app.py", source)), source


def test_each_name_belongs_to_one_class():
    ours = [kind for kind in variants(Task) if kind.__module__.startswith("numbaformer.")]
    assert sorted(vars(kind)["name"] for kind in ours if "name" in vars(kind)) == sorted(NAMES)
