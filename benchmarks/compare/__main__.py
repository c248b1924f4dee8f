"""Run the workloads on each system in turns, and print medians, ratios and whether Shoal meets its targets."""

import argparse
import json
import platform
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.compare import runner, trial
from benchmarks.compare.measure import CORES, Effort
from benchmarks.compare.table import GROUPS, WORKLOADS, Workload

Figures = dict[str, list[float]]  # each round's, by system

# Ray and Dask would need a quarter of an hour for a million tasks. The figures are by the task, so they still compare.
FULL = {"shoal": Effort(1, 1_000_000, 0.5), "others": Effort(1, 20_000, 0.5)}
QUICK = {"shoal": Effort(0.5, 200_000, 0.25), "others": Effort(0.5, 5_000, 0.25)}
_COLD = 4  # times as long to warm up, for a workload that has a start of the system to itself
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
    parser.add_argument("-g", "--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("-s", "--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("-r", "--rounds", type=int, help="trials of each workload on each system (default: 3)")
    parser.add_argument("-q", "--quick", action="store_true", help="one round of short trials, for a rough look")
    parser.add_argument("--scale", type=int, default=1, help="multiply the size of each workload that has one")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every trial's figure to this file")
    arguments = parser.parse_args()
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else 3
    if min(arguments.rounds, arguments.scale) < 1:
        parser.error("--rounds and --scale must be at least 1.")
    for system in {"ray", "dask"}.intersection(arguments.systems).difference(versions()):
        parser.error(f"{system} is not installed. Use `make bench`, or leave it out with --systems.")
    return arguments


def versions() -> dict[str, str]:
    installed = {package.name: package.version for package in metadata.distributions()}
    return {name: installed[name] for name in trial.SYSTEMS if name in installed}


def batches(workloads: Sequence[Workload]) -> list[list[Workload]]:
    """Those that can share a start of each system. Starting Ray or Dask takes longer than most workloads do."""
    shared: dict[object, list[Workload]] = {}
    for workload in workloads:
        key = workload.name if workload.alone else trial.module_of("shoal", workload.name)
        shared.setdefault(key, []).append(workload)
    return list(shared.values())


def is_repeated(workload: Workload, system: str) -> bool:
    """Memory hardly varies, and a system that no target names is there only for a rough comparison."""
    return workload not in GROUPS["memory"] and (system == "shoal" or system in workload.factors)


def take_turns(
    batch: Sequence[Workload], systems: Sequence[str], rounds: int, efforts: Mapping[str, Effort]
) -> tuple[list[tuple[Workload, Figures]], bool]:
    """Each system's figures, and whether every trial succeeded. A system that fails a workload gets no figure."""
    results: list[tuple[Workload, Figures]] = [
        (workload, {system: [] for system in systems if trial.supports(system, workload.name)}) for workload in batch
    ]
    succeeded = True
    for turn in range(rounds):
        # Alternating the order cancels a steady drift in the machine's speed.
        for system in systems[:: -1 if turn % 2 else 1]:
            effort = efforts.get(system, efforts["others"])
            if batch[0].alone:
                effort = effort._replace(warm_up=_COLD * effort.warm_up)
            due = [row for row in results if system in row[1] and (not turn or is_repeated(row[0], system))]
            succeeded &= run_trials(system, due, effort)
    return results, succeeded


def run_trials(system: str, due: list[tuple[Workload, Figures]], effort: Effort) -> bool:
    """Add a figure to each row. After a failure, the rest go on with a new start of the system."""
    succeeded = True
    while due:
        module = trial.module_of(system, due[0][0].name)
        rows = [row for row in due if trial.module_of(system, row[0].name) is module]
        began, error = time.monotonic(), None
        try:
            values: Sequence[float] = runner.run(system, [workload.name for workload, _ in rows], effort)
        except runner.TrialError as failure:
            values, error = failure.figures[: len(rows) - 1], failure
        for (workload, figures), value in zip(rows, values, strict=False):
            print(f"{workload.name:27}{system:6}{number(value):>12} {workload.unit}", file=sys.stderr)
            figures[system].append(value)
        if error:
            workload, figures = rows[len(values)]
            print(f"{workload.name} failed on {system}: {error}", file=sys.stderr)
            del figures[system]
            succeeded = False
        print(f"  ({time.monotonic() - began:.0f} s)", file=sys.stderr)
        due = [row for row in due if row not in rows[: len(values) + 1]]
    return succeeded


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
    efforts = {who: each._replace(scale=arguments.scale) for who, each in (QUICK if arguments.quick else FULL).items()}
    systems = [system for system in trial.SYSTEMS if system in arguments.systems]
    results, complete = [], True
    chosen = [each for group in GROUPS if group in arguments.groups for each in GROUPS[group]]
    for batch in batches([workload for workload in chosen if workload.name in arguments.workloads]):
        rows, succeeded = take_turns(batch, systems, arguments.rounds, efforts)
        results += rows
        complete &= succeeded
    results.sort(key=lambda row: chosen.index(row[0]))

    software = ", ".join(f"{name} {version}" for name, version in versions().items() if name in systems)
    setting = f"{CORES} cores, Python {platform.python_version()}, {software}, scale {arguments.scale}"
    console = Console(width=None if sys.stdout.isatty() else 200, highlight=False)
    console.print(report(results, systems))
    console.print(
        f"Medians of {arguments.rounds} round(s) on {setting}. In brackets: how many times better Shoal is.\n"
        "Memory, and systems that a row's targets do not name, are measured in the first round only.\n"
        "ideal: the same work in one process with plain copies or pickles, a bare Python TLS stream, "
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
