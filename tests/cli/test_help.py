import re
import shlex
from importlib.metadata import version

import pytest
import typer

from numbaformer.cli import _app, main


def walk(group, path=()):
    for name, command in group.commands.items():
        yield " ".join((*path, name)), command
        if hasattr(command, "commands"):
            yield from walk(command, (*path, name))


COMMANDS = dict(walk(typer.main.get_command(_app)))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_examples_that_the_command_accepts(name, capsys):
    with pytest.raises(SystemExit):
        main([*name.split(), "--help"])
    examples = capsys.readouterr().out.rpartition("Example")[2].splitlines()[1:]
    assert examples
    for line in examples:
        assert f" numbaformer {name} " in line
        words = shlex.split(line.partition("numbaformer")[2])
        depth = 2 if words[0] == "plot" else 1
        COMMANDS[" ".join(words[:depth])].make_context(name, words[depth:])  # which parses, and runs nothing


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_option_and_gives_its_default(name):
    command = COMMANDS[name]
    context = command.context_class(command)
    for parameter in command.params:
        assert parameter.help, parameter.name
        is_switch = parameter.default is False  # off unless it is given
        if not (parameter.required or is_switch):
            assert "[default: " in parameter.get_help_record(context)[1], parameter.name


def test_no_summary_is_cut_short_and_the_version_is_shown(command):
    assert "..." not in command("--help").output.partition("Commands:")[2]
    assert "..." not in command("plot --help").output.partition("Commands:")[2]
    assert command("--version") == (0, f"numbaformer {version('numbaformer')}\n", "")


@pytest.mark.parametrize(
    ("task", "own", "others"),
    [
        (
            "classify",
            ["--balance", "--folds", "--exact-labels"],
            ["--prefix", "--decoder-layers", "--sampled-softmax"],
        ),
        ("translate", ["--prefix", "--decoder-layers"], ["--balance", "--folds", "--exact-labels"]),
        ("chat", ["--lora", "--epochs"], ["--preset", "--width", "--keep-labels"]),
    ],
)
def test_a_tasks_help_lists_only_its_own_options(task, own, others, command):
    listed = re.findall(r"(?m)^  (--[\w-]+)", command(f"train {task} --help").output)
    assert set(own) <= set(listed)
    assert not set(others) & set(listed)
    assert f"  {others[0]} " in command("train --help").output
