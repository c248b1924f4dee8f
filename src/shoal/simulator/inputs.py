"""The nodes and the jobs of a simulation, from their files."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from shoal.model.config import Config
from shoal.model.errors import AdmissionError, ConfigError
from shoal.model.nodes import Gpu, NodeSpec
from shoal.model.placement import ANYWHERE, Placement
from shoal.model.resources import UNIT, Resources, to_units
from shoal.model.text import counted, shown
from shoal.model.units import parse_duration, parse_number, parse_size
from shoal.simulator.dates import read_dates
from shoal.simulator.replay import queue_of
from shoal.simulator.swf import read_swf
from shoal.simulator.table import Columns, Row, Table
from shoal.simulator.types import MAX_JOBS, MAX_NODES, Job, Note

MAX_GPUS = 1024  # on one node

_ALIASES = {
    **dict.fromkeys(("cpu", "num_cpus", "cores"), "cpus"),
    **dict.fromkeys(("gpu", "num_gpus"), "gpus"),
    **dict.fromkeys(("mem", "ram"), "memory"),
    **dict.fromkeys(("gpumodel", "gpu_type"), "gpu_model"),
}
_NODE_COLUMNS = Columns(
    required=("name", "cpus", "memory", "gpus"),
    optional=("gpu_model", "rack", "partition"),
    aliases=_ALIASES | dict.fromkeys(("node", "node_name", "host", "hostname"), "name"),
    text=("name", "gpu_model", "rack", "partition"),
    with_units=("memory",),
)
_JOB_COLUMNS = Columns(
    required=("name", "submit", "duration", "cpus", "memory", "gpus"),
    optional=("queue", "user", "group", "nodes", "priority", "time_limit", "max_wait", "gpu_model", "partition"),
    aliases=_ALIASES
    | {"job": "name", "job_name": "name", "submit_time": "submit", "username": "user", "num_nodes": "nodes"}
    | {"timelimit": "time_limit", "maxwait": "max_wait"},
    text=("name", "queue", "user", "group", "gpu_model", "partition"),
    with_units=("memory", "submit", "duration", "time_limit", "max_wait"),
)


_size = lru_cache(maxsize=4096)(parse_size)


def _ignore(note: str) -> None:
    pass


def read_nodes(path: str | os.PathLike[str], note: Note = _ignore) -> list[NodeSpec]:
    """Raises `ConfigError`."""
    table = Table(path, _NODE_COLUMNS, MAX_NODES, note)
    table.note_gaps(("memory", "gpus"), note)
    nodes: dict[str, NodeSpec] = {}
    for row in table.rows:
        name = table.required(row, "name", str)
        if name in nodes:
            raise table.error(row, "name", f"{shown(name)} is listed twice. Give each node its own name.")
        cards = table.optional(row, "gpus", lambda cell: _whole(cell, 0, MAX_GPUS)) or 0
        resources = Resources(table.required(row, "cpus", _units), _memory(table, row), cards * UNIT)
        gpus = tuple(Gpu(index, str(index), table.text(row, "gpu_model")) for index in range(cards))
        nodes[name] = NodeSpec(name, resources, gpus, table.text(row, "rack"), table.text(row, "partition"))
    if small := [node for node in nodes.values() if 0 < node.resources.memory < 2**20]:
        note(
            f"{path}: node {shown(small[0].name)} has under 1 MiB of memory. A bare number is bytes; write like 16GiB."
        )
    return list(nodes.values())


def read_jobs(
    path: str | os.PathLike[str], nodes: Sequence[NodeSpec], config: Config | None = None, note: Note = _ignore
) -> list[Job]:
    """From CSV, or from Standard Workload Format if the name ends in `.swf` or `.swf.gz`. Raises `ConfigError`.

    Without a configuration there is one queue, and the jobs' own are ignored.
    """
    if Path(path).name.lower().endswith((".swf", ".swf.gz")):
        jobs = read_swf(path, nodes, config or Config(), note)
    else:
        jobs = _read_csv(path, nodes, config, note)
    _check_partitions(path, jobs, nodes, config or Config(), note)
    return jobs


def _check_partitions(
    path: str | os.PathLike[str], jobs: list[Job], nodes: Sequence[NodeSpec], config: Config, note: Note
) -> None:
    """Jobs that name no partition have nowhere to run if every node is kept for those that do."""
    names = sorted({node.partition for node in nodes})
    if not names or not all(name and config.is_exclusive(name) for name in names):
        return

    def has_partition(job: Job) -> bool:
        try:
            queue = queue_of(config, job.queue, job.user, job.groups)
        except AdmissionError:
            return True  # it is refused for that instead
        return bool(queue.default_partition)

    if homeless := sum(not (job.placement.partition or has_partition(job)) for job in jobs):
        message = (
            f"{path}: every node is in an exclusive partition ({', '.join(map(shown, names[:5]))}"
            f"{', ...' * (len(names) > 5)}), so the {counted(homeless, 'job')} with no partition cannot run. "
            "Give jobs a 'partition' column, or leave that column of the nodes empty; or in the configuration give "
            "queues a default_partition, or a [[partition]] exclusive = false."
        )
        if homeless == len(jobs):
            raise ConfigError(message)
        note(message)


def _read_csv(path: str | os.PathLike[str], nodes: Sequence[NodeSpec], config: Config | None, note: Note) -> list[Job]:
    table = Table(path, _JOB_COLUMNS, MAX_JOBS, note)
    table.note_gaps(("memory", "gpus"), note)
    if config is None and any(row.cells.get("queue", "default") != "default" for row in table.rows):
        note(f"{path} names queues, but there is no --config: all jobs share the queue 'default'.")
    models = _Spellings(gpu.model for node in nodes for gpu in node.gpus)
    partitions = _Spellings(node.partition for node in nodes)
    queues = _Spellings(n for q in (config.queues if config else ()) for n in (q.name, q.name.rpartition(".")[2]))
    dates = read_dates(table, "submit")

    def queue(row: Row) -> str | None:
        if config is None or "queue" not in row.cells:
            return None
        try:
            return config.leaf(queues.match(table.text(row, "queue"))).name
        except AdmissionError as error:
            raise table.error(row, "queue", str(error)) from None

    def job(index: int, row: Row) -> Job:
        gpus = table.optional(row, "gpus", _cards) or 0
        resources = Resources(table.required(row, "cpus", _units), _memory(table, row), gpus)
        model = "|".join(models.match(name.strip()) for name in table.text(row, "gpu_model").split("|"))
        placement = Placement(partitions.match(table.text(row, "partition")), gpu_model=model if gpus else "")
        return Job(
            table.required(row, "name", str),
            dates[index] if dates else table.required(row, "submit", parse_duration),
            table.required(row, "duration", parse_duration),
            (resources,) * (table.optional(row, "nodes", lambda cell: _whole(cell, 1, MAX_NODES)) or 1),
            queue=queue(row),
            user=table.text(row, "user"),
            groups=(table.text(row, "group"),) if "group" in row.cells else None,
            priority=table.optional(row, "priority", lambda cell: _whole(cell, -(10**9), 10**9)) or 0,
            time_limit=table.optional(row, "time_limit", _limit) or None,
            max_wait=table.optional(row, "max_wait", _limit),
            placement=ANYWHERE if placement == ANYWHERE else placement,  # the scheduler knows that one at a glance
        )

    return [job(index, row) for index, row in enumerate(table.rows)]


class _Spellings:
    """Names that another file declares, to be found in any letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_fold: dict[str, set[str]] = {}
        for name in names:
            self._by_fold.setdefault(name.casefold(), set()).add(name)

    def match(self, name: str) -> str:
        found = self._by_fold.get(name.casefold(), ())
        return next(iter(found)) if len(found) == 1 else name


def _memory(table: Table, row: Row) -> int:
    return table.optional(row, "memory", _size) or 0


@lru_cache(maxsize=4096)
def _units(cell: str) -> int:
    return to_units("The amount", parse_number(cell))


def _cards(cell: str) -> int:
    if (units := _units(cell)) > UNIT and units % UNIT:
        raise ValueError(f"{shown(cell)} is neither a fraction of one card nor a whole number of cards.")
    return units


def _whole(cell: str, least: int, most: int) -> int:
    try:
        number = float(cell)
    except ValueError:
        number = float("nan")
    if not (least <= number <= most and number.is_integer()):
        raise ValueError(f"{shown(cell)} is not a whole number from {least:,} to {most:,}.")
    return int(number)


def _limit(cell: str) -> float | None:
    return None if cell.casefold() in ("unlimited", "infinite", "inf") else parse_duration(cell)
