"""How commands print. Results go to standard output and all else to standard error; users' text is never markup."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from shoal.model.errors import ConfigError
from shoal.model.text import printable

FILE = click.Path(path_type=Path, readable=False)  # the readers say what is wrong with a file
_UNBOUNDED = 10_000  # a narrow terminal wraps a table's lines, where a narrowed table would lose digits


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    print(f"Note: {printable(text)}", file=sys.stderr)


def print_json(value: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,), total: bool = False
) -> None:
    """Columns are aligned right, except those at the places in `left`. With `total`, the last row stands out."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for place, heading in enumerate(headings):
        table.add_column(Text(heading), justify="left" if place in left else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if total:
        table.rows[-1].style = "bold"
    Console(width=_UNBOUNDED).print(table)


def tree_name(name: str) -> str:
    """A queue's last name, indented under its parent."""
    return "  " * name.count(".") + name.rpartition(".")[2]


def amount(number: float) -> str:
    """Three digits or so, and never an exponent."""
    return f"{number:,.0f}" if number >= 99.95 else f"{round(number, 1 if number >= 1 else 3):g}"


def check_output(path: Path | None, *others: Path | None) -> None:
    """Refuse a file that cannot be written, or that is one of the command's other files, before any long work."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}.")
    if any(other and other.resolve() == path.resolve() for other in others):
        raise ConfigError(f"Writing {path} would overwrite another of this command's files. Choose another name.")


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call for each item done. A terminal shows a bar; a log gets a line every ten seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=total)
            yield lambda: bar.advance(task)
        return

    done, last = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, last
        done += 1
        if time.monotonic() - last >= 10:
            last = time.monotonic()
            print(f"{label}: {done:,} of {total:,}", file=sys.stderr)

    yield advance
