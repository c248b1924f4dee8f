"""The workloads for `multiprocessing.Pool`, which has no actors, refs or nested tasks."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import Pool
from typing import TypeVar

from benchmarks.compare import measure, tasks
from benchmarks.compare.measure import BATCH, CORES, Effort

Argument = TypeVar("Argument")
Result = TypeVar("Result")


@contextmanager
def session(system: str) -> Iterator[Pool]:
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        _apply_all(pool, tasks.spin, [0.2] * 2 * CORES)
        yield pool


def first_result(system: str) -> float:
    return measure.seconds_to_result(
        f"import multiprocessing\npool = multiprocessing.get_context('fork').Pool({CORES})\n"
        "result = pool.apply(abs, (1,))"
    )


def _apply_all(pool: Pool, function: Callable[[Argument], Result], arguments: Iterable[Argument]) -> list[Result]:
    pending = [pool.apply_async(function, (argument,)) for argument in arguments]
    return [result.get() for result in pending]


def task(pool: Pool, effort: Effort) -> float:
    return measure.rate(effort, lambda: pool.apply(tasks.echo, (1,)), gives=1)


def tasks_in_flight(pool: Pool, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: _apply_all(pool, tasks.echo, batch))


def wait(pool: Pool, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: pool.imap_unordered(tasks.echo, batch))


def idle_memory(pool: Pool, effort: Effort) -> float:
    return measure.settled_memory() / 1e6


def mixed(pool: Pool, effort: Effort) -> float:
    lengths = measure.mixed_lengths()
    return measure.elapsed(lambda: _apply_all(pool, tasks.spin, lengths))


def queued_memory(pool: Pool, effort: Effort) -> float:
    for _ in range(CORES):
        pool.apply_async(tasks.occupy)
    added = measure.memory_added(lambda: [pool.apply_async(tasks.echo, (number,)) for number in range(effort.tasks)])
    return added / effort.tasks


def dropped_memory(pool: Pool, effort: Effort) -> float:
    return measure.growth_per_task(effort, lambda: _apply_all(pool, tasks.kilobyte, BATCH))
