import shlex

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
