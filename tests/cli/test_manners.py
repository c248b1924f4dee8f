"""What holds for every command."""

import io
import os
import re
import subprocess
import sys

import click
import pytest

from shoal.cli import app
from shoal.cli.output import table_lines

LISTINGS = "jobs", "show", "status", "queues", "nodes", "devices", "usage", "apps", "doctor", "token list"


def walk(group, start=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield start + name, command
        if isinstance(command, click.Group):
            yield from walk(command, f"{start}{name} ")


COMMANDS = dict(walk(app))


def shoal(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "shoal", *arguments], stderr=subprocess.PIPE, text=True, **options)


def test_every_help_has_an_example_of_its_own_command():
    lacking = [name for name, it in COMMANDS.items() if f"shoal {name}" not in it.help.partition("Example")[2]]
    assert lacking == []


def test_every_listing_has_json_and_takes_an_address():
    for name in LISTINGS:
        assert {"--json", "--address"} <= {flag for option in COMMANDS[name].params for flag in option.opts}, name


def test_the_reference_lists_every_command_and_no_other(pytestconfig):
    page = (pytestconfig.rootpath / "docs/cli.md").read_text()
    listed = set(re.findall(r"(?m)^\| `shoal ([a-z]+(?: [a-z]+)?)\b", page))
    groups = {name for name, command in COMMANDS.items() if isinstance(command, click.Group)}
    assert listed - groups == set(COMMANDS) - groups


def test_a_command_loads_no_other_commands_module():
    code = "import sys, shoal.cli as c; c.app.get_command(None, 'doctor'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.removeprefix("shoal.cli.") for name in loaded if name.startswith("shoal.cli.")}
    assert (ours, "rich" in loaded) == ({"asking", "output", "doctor"}, False)


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        assert shoal("completion", "zsh", stdout=closed).stderr == ""
        done = shoal("completion", "zsh", stdout=full)
    assert (done.returncode, done.stderr) == (1, "Error: No space left on device.\n")


@pytest.mark.parametrize(("terminal", "no_color", "styled"), [(True, "", True), (True, "1", False), (False, "", False)])
def test_tables_line_up_and_are_styled_only_on_a_willing_terminal(monkeypatch, terminal, no_color, styled):
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8")
    monkeypatch.setattr(stream, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    heading, _, *rows = table_lines(["Name", "N"], [["模型", "1"], ["a\nb\x1b", "20"]])
    assert ("\x1b" in heading) == styled
    assert rows == ["模型       1", r"a\nb\x1b  20"]


@pytest.mark.parametrize("name", ["down", "restart", "up"])
def test_a_command_for_this_machine_refuses_the_address_of_another(name):
    with pytest.raises(click.UsageError, match="takes no --address"):
        app.main(["--address", "/elsewhere", name], standalone_mode=False)
