"""Run each workload that has a size on Shoal, and again at ten times that, to see what grows faster than the work.

Memory is the whole machine's, so run nothing else meanwhile. It takes up to about 8 GB.
"""

import argparse
import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.compare import runner
from benchmarks.compare.__main__ import VERDICTS, number
from benchmarks.compare.measure import GROWTH, Effort
from benchmarks.compare.table import SIZED

_EFFORT = Effort(seconds=0.3, tasks=0, warm_up=0.1, grow=True)
_BOUND = 2  # a cost that is quadratic would grow by `GROWTH`, and leaving the processor's caches by up to this
_NOISE = 5e6  # bytes


def ratios(rate: float, peak: float, large_rate: float, large_peak: float) -> tuple[float, float]:
    """By how much the time and the memory for each unit of work have grown."""
    return rate / large_rate, max(large_peak, _NOISE) / max(peak, _NOISE) / GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare.growth", description=__doc__)
    names = [workload.name for workload in SIZED]
    parser.add_argument("-w", "--workloads", nargs="+", choices=names, default=names, metavar="NAME")
    chosen = parser.parse_args().workloads
    headings = "Rate", f"At {GROWTH}x", "Time a unit", "Peak MB", f"At {GROWTH}x", "Memory a unit", f"Within {_BOUND}x"
    table = Table("Workload", "Unit", *(Column(heading, justify="right") for heading in headings), box=box.MARKDOWN)
    complete = True
    for workload in (each for each in SIZED if each.name in chosen):
        try:
            figures = runner.run("shoal", [workload.name], _EFFORT)
        except runner.TrialError as error:
            print(f"{workload.name} failed: {error}", file=sys.stderr)
            complete = False
            continue
        time, memory = ratios(*figures)
        cells = [*map(number, figures[::2]), f"{time:.2f}x", *(f"{peak / 1e6:,.0f}" for peak in figures[1::2])]
        cells.append(f"{memory:.2f}x")
        print(f"{workload.name:27}", *(f"{cell:>11}" for cell in cells), file=sys.stderr)
        table.add_row(workload.title, workload.unit, *cells, VERDICTS[max(time, memory) <= _BOUND])
    Console(width=None if sys.stdout.isatty() else 200, highlight=False).print(table)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
