"""The names, arguments and options that a released manual shows keep working.

Remove a line of manual_names.txt only with an upgrade step in CHANGELOG.md.
"""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import typer

import probekit as pk
from probekit.cli.main import app

LINES = Path(__file__).with_name("manual_names.txt").read_text("utf-8").splitlines()


def is_offered(line):
    """A line is `pk.name`, `pk.name(argument) at 2` or `pk.name(argument) keyword_only`."""
    name, argument, place = re.fullmatch(r"pk\.([\w.]+)(?:\((\w+)\) (.+))?", line).groups()
    try:
        thing = attrgetter(name)(pk)
    except AttributeError:
        return False
    names = list(inspect.signature(thing).parameters) if argument else []
    if argument and place.startswith("at"):
        return names[int(place[3:]) :][:1] == [argument]
    return not argument or argument in names


def test_the_names_and_arguments_are_there():
    assert [line for line in LINES if line.startswith("pk.") and not is_offered(line)] == []


def test_the_options_are_there():
    group = typer.main.get_command(app)
    shown = [line.split()[1:] for line in LINES if line.startswith("probekit ")]
    offered = {
        command: {flag for o in group.get_command(None, command).params for flag in o.opts}
        for command in dict(shown)
    }
    assert [(command, flag) for command, flag in shown if flag not in offered[command]] == []
