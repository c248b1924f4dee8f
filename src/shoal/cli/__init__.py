"""The `shoal` command: parsing and printing only.

Every command pays for what this package imports, so its modules import the rest of Shoal inside their commands.
It uses Click because Typer loads pydantic for each command, which takes over 100 ms.
"""

import io
import os
import sys
from typing import NoReturn

import click

from shoal.cli import cluster, config, devices, nodes, simulate
from shoal.model.errors import ShoalError
from shoal.model.text import printable


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[*cluster.commands, *nodes.commands, devices.devices, config.group, simulate.simulate],
)
def app() -> None:
    """Share a team's machines, with a guaranteed part for each group."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold letters that the locale lacks
    try:
        app(prog_name="shoal")
    except ShoalError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except Exception as error:
        _fail(f"Shoal failed with {error!r}. This is a bug; SHOAL_DEBUG=1 shows where it happened.")


def _fail(message: str) -> NoReturn:
    if os.environ.get("SHOAL_DEBUG"):
        raise
    sys.exit("Error: " + "\n".join(map(printable, message.split("\n"))))
