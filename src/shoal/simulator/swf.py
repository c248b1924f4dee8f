"""Standard Workload Format, as the Parallel Workloads Archive defines it: 18 numbers a job, and -1 for unknown."""

import math
import os
from collections import Counter
from collections.abc import Sequence

from shoal.model.config import Config
from shoal.model.errors import ConfigError
from shoal.model.files import read_bytes
from shoal.model.nodes import NodeSpec
from shoal.model.placement import Strategy
from shoal.model.resources import UNIT, Resources
from shoal.model.text import counted, shown
from shoal.model.units import MAX_SECONDS
from shoal.simulator.types import MAX_FILE_BYTES, MAX_JOBS, MAX_NODES, Job, Note

_FIELDS = 18
_PARTIAL_RUNS = (2, 3, 4)  # statuses of lines that repeat a part of a job which another line sums up


def read_swf(path: str | os.PathLike[str], nodes: Sequence[NodeSpec], config: Config, note: Note) -> list[Job]:
    # Only comments may hold anything but ASCII, and they are not read.
    text = read_bytes(path, MAX_FILE_BYTES).decode("utf-8-sig", "replace")
    sizes = {node.resources for node in nodes}
    queues = {queue.name.rpartition(".")[2] for queue in config.leaves}
    jobs: list[Job] = []
    left_out: Counter[str] = Counter()
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition(";")[0].split()):
            continue
        try:
            job = _job(_numbers(words), sizes, queues)
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        if isinstance(job, str):
            left_out[job] += 1
        else:
            jobs.append(job)
        if len(jobs) > MAX_JOBS:
            raise ConfigError(f"{path} has more jobs than the limit of {MAX_JOBS:,}.")
    for why, count in left_out.items():
        note(f"{path}: left out {counted(count, 'line')} {why}.")
    if not jobs:
        raise ConfigError(f"{path} has no job that can be replayed.")
    return jobs


def _numbers(words: Sequence[str]) -> list[float]:
    if len(words) != _FIELDS:
        raise ValueError(
            f"it has {counted(len(words), 'field')}. Standard Workload Format is ASCII text with {_FIELDS} numbers "
            "to a job, between spaces, and ';' before a comment."
        )
    numbers = []
    for place, word in enumerate(words, 1):
        try:
            numbers.append(float(word))
        except ValueError:
            numbers.append(math.nan)
        if not abs(numbers[-1]) <= MAX_SECONDS:
            raise ValueError(f"field {place} is {shown(word)}, not a number of at most {MAX_SECONDS:,}.")
    return numbers


def _job(fields: Sequence[float], sizes: set[Resources], queues: set[str]) -> Job | str:
    """The job, or why it is left out."""
    name, submit, _, duration, allocated, _, _, requested, limit, kibibytes, status, user, group, _, queue, *_ = fields
    processors = math.ceil(allocated if allocated > 0 else requested)
    if status in _PARTIAL_RUNS:
        return "for partial runs"
    if submit < 0 or duration < 0 or processors <= 0:
        return "with no submit time, run time or processors"
    return Job(
        f"{name:.0f}",
        submit,
        duration,
        _bundles(processors, int(max(kibibytes, 0) * 1024), sizes),
        Strategy.PACK,
        queue=f"{queue:.0f}" if f"{queue:.0f}" in queues else None,
        user=f"{user:.0f}" if user >= 0 else "",
        groups=(f"{group:.0f}",) if group >= 0 else None,
        # The log shows that the job ran this long, so a shorter estimate was not enforced.
        time_limit=max(limit, duration) if limit > 0 else None,
    )


def _bundles(processors: int, memory_each: int, sizes: set[Resources]) -> tuple[Resources, ...]:
    """The format does not say how processors lay on nodes. Pieces that fill the smallest node can use every node."""
    fits = (min(size.cpus // UNIT, size.memory // memory_each if memory_each else size.cpus) for size in sizes)
    piece = min((fit for fit in fits if fit), default=processors)
    whole, rest = divmod(processors, piece)
    if whole > MAX_NODES:
        raise ValueError(f"{processors:,} processors would take more than the limit of {MAX_NODES:,} nodes.")
    bundles = (Resources(piece * UNIT, piece * memory_each),) * whole
    return (*bundles, Resources(rest * UNIT, rest * memory_each)) if rest else bundles
