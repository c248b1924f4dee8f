"""Run the workloads on each system in turns, and print medians, ratios and whether Shoal meets its targets."""

import argparse
import json
import platform
import statistics
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.compare import runner, trial
from benchmarks.compare.measure import CORES, Effort
from benchmarks.compare.table import WORKLOADS, Workload

Figures = dict[str, list[float]]  # each round's, by system

# Ray and Dask would need a quarter of an hour for a million tasks. The figures are by the task, so they still compare.
FULL = {"shoal": Effort(2, 1_000_000), "others": Effort(2, 20_000)}
QUICK = {"shoal": Effort(0.5, 200_000), "others": Effort(0.5, 5_000)}
VERDICTS = {True: "[green]met[/]", False: "[bold red]MISSED[/]", None: "[dim]not measured[/]"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog="workloads:\n" + "\n".join(f"  {workload.name:27}{workload.title}" for workload in WORKLOADS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names, systems = [workload.name for workload in WORKLOADS], list(trial.SYSTEMS)
    parser.add_argument("-w", "--workloads", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("-s", "--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("-r", "--rounds", type=int, help="trials of each workload on each system (default: 3)")
    parser.add_argument("-q", "--quick", action="store_true", help="one round of short trials, for a rough look")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every trial's figure to this file")
    arguments = parser.parse_args()
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else 3
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    for system in {"ray", "dask"}.intersection(arguments.systems).difference(versions()):
        parser.error(f"{system} is not installed. Use `make bench`, or leave it out with --systems.")
    return arguments


def versions() -> dict[str, str]:
    installed = {package.name: package.version for package in metadata.distributions()}
    return {name: installed[name] for name in trial.SYSTEMS if name in installed}


def take_turns(
    workload: Workload, systems: Sequence[str], rounds: int, efforts: Mapping[str, Effort]
) -> tuple[Figures, bool]:
    """Each system's figures, and whether every trial succeeded. A system that fails a trial gets no figure."""
    figures: Figures = {system: [] for system in systems if trial.supports(system, workload.name)}
    entrants = len(figures)
    for turn in range(rounds):
        # Alternating the order cancels a steady drift in the machine's speed.
        for system in list(figures)[:: -1 if turn % 2 else 1]:
            try:
                figure = runner.run(system, workload.name, efforts.get(system, efforts["others"]))
            except runner.TrialError as error:
                print(f"{workload.name} failed on {system}: {error}", file=sys.stderr)
                del figures[system]
            else:
                print(f"{workload.name:27}{system:6}{number(figure):>12} {workload.unit}", file=sys.stderr)
                figures[system].append(figure)
    return figures, len(figures) == entrants


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def report(results: Sequence[tuple[Workload, Figures]], systems: Sequence[str]) -> Table:
    table = Table("Workload", "Unit", *(Column(name, justify="right") for name in systems), "Targets", box=box.MARKDOWN)
    for workload, figures in results:
        medians = {system: statistics.median(values) for system, values in figures.items()}
        cells = []
        for system in systems:
            advantage = None if system == "shoal" else workload.advantage(medians, system)
            ratio = "" if advantage is None else f" ({number(advantage)}x)"
            cells.append(number(medians[system]) + ratio if system in medians else "")
        targets = "; ".join(f"{target}: {VERDICTS[met]}" for target, met in workload.verdicts(medians).items())
        table.add_row(workload.title, workload.unit, *cells, targets)
    return table


def main() -> int:
    arguments = parse_arguments()
    efforts = QUICK if arguments.quick else FULL
    systems = [system for system in trial.SYSTEMS if system in arguments.systems]
    results, complete = [], True
    for workload in WORKLOADS:
        if workload.name in arguments.workloads:
            figures, succeeded = take_turns(workload, systems, arguments.rounds, efforts)
            results.append((workload, figures))
            complete &= succeeded

    software = ", ".join(f"{name} {version}" for name, version in versions().items() if name in systems)
    setting = f"{CORES} cores, Python {platform.python_version()}, {software}"
    console = Console(width=None if sys.stdout.isatty() else 200, highlight=False)
    console.print(report(results, systems))
    console.print(
        f"Medians of {arguments.rounds} round(s) on {setting}. In brackets: how many times better Shoal is.\n"
        "ideal: a plain memory copy, a bare Python TLS stream, "
        "or a schedule in which each free worker takes the next task instantly.\n"
        "Between nodes, Shoal uses TLS and Ray does not. A placement group is made, waited for and removed.\n"
        f"Memory by the task is over {efforts['shoal'].tasks:,} tasks on Shoal, {efforts['others'].tasks:,} on others."
    )
    if arguments.json:
        by_name = {workload.name: figures for workload, figures in results}
        arguments.json.write_text(json.dumps({"setting": setting, "figures": by_name}, indent=2) + "\n")
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
