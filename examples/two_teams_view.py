"""What the demo of two teams shows: live in a terminal, as plain lines in a pipe, or as a picture."""

import io
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

COLOURS = ("#3ba9e0", "#f2a03d")
BLOCKS = ("█", "▒")  # where there is no colour to tell the teams apart
ROWS = 6
MARGIN = 8
LEAST_SPAN_S = 10


@dataclass
class Team:
    name: str
    guarantee: float  # CPUs
    held: float = 0
    arrived: float | None = None
    fits: int = 0
    total: int = 0
    best: str = ""
    accuracy: float = 0
    finished: bool = False


def _cpus(count: float) -> str:
    return f"{count:g} CPU{'' if count == 1 else 's'}"


@dataclass
class Scene:
    """The machine over time, from samples of `shoal.queues()`. The first team arrives first."""

    cpus: float
    teams: list[Team]
    samples: list[tuple[float, list[float]]] = field(default_factory=list)  # a time, and each team's CPUs
    events: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)  # by team and kind

    def record(self, now: float, held: Mapping[str, float]) -> None:
        for team in self.teams:
            team.held = held[team.name]
            if team.finished:
                self._tell(team, "finishes", now, "finishes its search")
        self.samples.append((now, [team.held for team in self.teams]))
        for team in self.teams:
            if team.arrived is None:
                continue
            self._tell(team, "arrives", team.arrived, f"arrives with {team.total} fits to do")
            if team is not self.teams[0] and team.held >= math.floor(team.guarantee):
                self._tell(team, "shares", now, f"has its share after {(now - team.arrived) * 1000:.0f} ms")
            if team.held >= math.floor(self.cpus):
                finished = sum(other.finished for other in self.teams)  # so that it is told again after one has
                self._tell(team, f"borrows {finished}", now, f"borrows the idle half, and holds {_cpus(team.held)}")

    def _tell(self, team: Team, kind: str, when: float, text: str) -> None:
        self.events.setdefault((team.name, kind), (when, text))

    def story(self) -> list[Text]:
        colours = {team.name: colour for team, colour in zip(self.teams, COLOURS, strict=True)}
        return [
            Text.assemble((f"{when:5.1f} s ", "dim"), (name, colours[name]), f" {text}")
            for (name, _), (when, text) in self.events.items()
        ]

    def heading(self) -> Text:
        return Text(f"Two teams search for a digit classifier on {_cpus(self.cpus)}. Each is guaranteed half.", "bold")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.heading()
        yield ""
        plain = console.no_color or console.color_system is None
        yield from self._chart(max(10, options.max_width - MARGIN - 1), plain)
        yield ""
        for team, colour in zip(self.teams, COLOURS, strict=True):
            yield from _progress(team, colour, options.max_width)
        yield ""
        yield from self.story() or [Text("Loading scikit-learn...", "dim")]

    def _chart(self, width: int, plain: bool) -> Iterable[Text]:
        """CPUs held over time: the first team's from the bottom up, and the second's from the top down."""
        end = self.samples[-1][0] if self.samples else 0
        span = max(end, LEAST_SPAN_S)
        columns = []
        for when in (span * (column + 0.5) / width for column in range(width)):
            place = bisect_right(self.samples, when, key=lambda sample: sample[0])
            columns.append(self.samples[place - 1][1] if place and when <= end else [0, 0])
        for row in reversed(range(ROWS)):
            level = self.cpus * (row + 0.5) / ROWS
            label = {ROWS - 1: "100%", ROWS // 2 - 1: "50%"}.get(row, "")
            line = Text.assemble((f"{label:>{MARGIN - 2}} {'┐' if row == ROWS - 1 else '┤' if label else '│'}", "dim"))
            owners = (0 if level < below else 1 if self.cpus - level < above else None for below, above in columns)
            for owner, run in groupby(owners):
                length = len(list(run))
                if owner is None:
                    line.append(" " * length)
                else:
                    name = f" {self.teams[owner].name} " if row == (1, ROWS - 2)[owner] else ""
                    band = (name if len(name) < length else "").center(length, BLOCKS[owner] if plain else " ")
                    line.append(band, f"#000000 on {COLOURS[owner]}")
            yield line
        yield Text(f"{'CPUs':>{MARGIN - 2}} └" + f" {span:.0f} s".rjust(width, "─"), "dim")


def _progress(team: Team, colour: str, width: int) -> RenderResult:
    bar = ProgressBar(team.total or 1, team.fits, complete_style=colour, finished_style=colour)
    row = Table.grid(padding=(0, 1))
    for column_width in (MARGIN - 1, max(5, width - 52), 15, 27):
        row.add_column(width=column_width, no_wrap=True)
    row.add_row(Text(team.name, f"bold {colour}"), bar, f"{team.fits}/{team.total or '?'} fits", _state(team))
    yield row
    best = Text.assemble(" " * MARGIN, f"best {team.accuracy:.2%} ", (team.best, "dim")) if team.best else Text()
    best.truncate(width, overflow="ellipsis")
    yield best


def _state(team: Team) -> str:
    if team.arrived is None:
        return "not here yet"
    if team.finished:
        return "finished"
    borrowed = team.held - team.guarantee
    return f"holds {_cpus(team.held)}" + (f", {borrowed:g} borrowed" if borrowed > 0 else "")


def show(scene: Scene, updates: Iterable[None], console: Console) -> None:
    if console.is_interactive:
        with Live(scene, console=console, auto_refresh=False) as live:
            for _ in updates:
                live.refresh()
        return

    console.print(scene.heading(), soft_wrap=True)
    told = 0
    for _ in updates:
        for line in scene.story()[told:]:
            console.print(line, soft_wrap=True)
            told += 1
    for team in scene.teams:
        result = f"{team.name}: {team.fits}/{team.total} fits, best {team.accuracy:.2%} by {team.best}"
        console.print(Text(result), soft_wrap=True)


def save_svg(scene: Scene, path: Path) -> None:
    """The picture stands alone: it loads no font, and has no link."""
    console = Console(file=io.StringIO(), record=True, width=92, color_system="truecolor", no_color=False)
    console.print(scene)
    svg = console.export_svg(title="", unique_id="demo")
    svg = re.sub(r"\s*@font-face \{.*?\}|\s*<!--.*?-->", "", svg, flags=re.DOTALL)
    path.write_text(svg.replace("Fira Code", "DejaVu Sans Mono, Menlo"), encoding="utf-8")
