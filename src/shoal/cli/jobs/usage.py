"""`shoal usage` and `shoal export`."""

import csv
import sys
from collections.abc import Iterable, Sequence
from typing import Literal

import click

from shoal.cli.asking import ADDRESS, JSON, ask_head
from shoal.cli.jobs import job_client
from shoal.cli.output import amount, print_json, print_table
from shoal.model.text import printable, to_cell


def _print_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, float):
            return f"{value:.6f}".rstrip("0").rstrip(".")
        return to_cell(printable(value)) if isinstance(value, str) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(headings)
    writer.writerows(map(cell, row) for row in rows)


@click.command()
@click.option("--by", type=click.Choice(["user", "queue"]), default="user", show_default=True, help="The rows.")
@click.option("--since", default="30d", show_default=True, metavar="TIME", help="How far back.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@JSON
@ADDRESS
def usage(by: Literal["user", "queue"], since: str, as_csv: bool, as_json: bool) -> None:
    """Show GPU and CPU hours, waits and lost work, by user or by queue.

    Hours are those that jobs, tasks and actors held. They are lost if they ended in a preemption or with their node.

    \b
    Examples:
      shoal usage
      shoal usage --by queue --since 90d --csv > quarter.csv
    """
    from msgspec.structs import astuple

    from shoal.model.jobs import Usage
    from shoal.model.units import format_duration

    rows = job_client().usage(by, since)
    fields = by, *Usage.__struct_fields__[1:]
    if as_json:
        return print_json([dict(zip(fields, astuple(row), strict=True)) for row in rows])
    if as_csv:
        return _print_csv(fields, map(astuple, rows))
    print_table(
        [
            by.title(),
            "GPU\nhours",
            "CPU\nhours",
            "Lost GPU\nhours",
            "Lost CPU\nhours",
            "Job\nstarts",
            "Mean\nwait",
            "Longest\nwait",
        ],
        [
            [
                row.name,
                *map(amount, (row.gpu_hours, row.cpu_hours, row.lost_gpu_hours, row.lost_cpu_hours, row.attempts)),
                *(format_duration(round(wait, 1)) for wait in (row.mean_wait, row.max_wait)),
            ]
            for row in rows
        ],
    )


@click.command()
@click.argument("what", type=click.Choice(["jobs", "nodes"]), default="jobs")
@click.option("--since", metavar="TIME", help="Only jobs submitted within this time. [default: the whole history]")
@JSON
@ADDRESS
def export(what: str, since: str | None, as_json: bool) -> None:
    """Print the history of jobs, or the nodes, as the CSV that `shoal simulate` reads.

    \b
    Example:
      shoal export jobs --since 30d > jobs.csv
      shoal export nodes > nodes.csv
      shoal simulate --nodes nodes.csv --jobs jobs.csv --config new.toml
    """
    from msgspec.structs import astuple

    from shoal.model.jobs import PastJob
    from shoal.model.messages.cluster import ListNodes, NodeInfo
    from shoal.model.resources import UNIT

    fields: Sequence[str] = PastJob.__struct_fields__
    if what == "jobs":
        jobs = sorted(job_client().workload(since), key=lambda job: job.submit)
        start = jobs[0].submit if jobs else 0.0
        for job in jobs:
            job.submit -= start
        rows = list(map(astuple, jobs))
    else:
        fields = "name", "cpus", "memory", "gpus", "gpu_model", "rack", "partition"
        rows = [
            (
                n.name,
                n.resources.cpus / UNIT,
                n.resources.memory,
                len(n.gpus),
                n.gpus[0].model if n.gpus else "",
                n.rack,
                n.partition,
            )
            for n in (node.spec for node in ask_head(ListNodes(), list[NodeInfo]))
        ]
    if as_json:
        return print_json([dict(zip(fields, row, strict=True)) for row in rows])
    _print_csv(fields, rows)


commands = [usage, export]
