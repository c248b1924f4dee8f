"""`shoal.Executor` and `shoal.map`, beside `ProcessPoolExecutor`."""

import asyncio
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks.compare import measure, tasks
from benchmarks.compare.interfaces import work
from benchmarks.compare.measure import BATCH, CORES, Effort

Map = Callable[..., Iterable[Any]]


class Session(NamedTuple):
    executor: Executor
    map: Map


@contextmanager
def session(system: str) -> Iterator[Session]:
    if system == "shoal":
        import shoal

        with shoal.init(num_cpus=CORES), shoal.Executor(CORES) as executor:
            yield Session(executor, shoal.map)
    else:
        with ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as pool:
            yield Session(pool, pool.map)


def large_rate(effort: Effort, map: Map, function: Callable[[Any], Any] = work.doubled) -> float:
    """Calls a second that each double a large array."""
    arrays = [work.large_array() for _ in range(work.LARGE_CALLS)]

    def run() -> list[int]:
        return [each if isinstance(each, int) else work.total(each) for each in map(function, arrays)]

    return measure.rate(effort, run, len(arrays), gives=[2 * len(array) for array in arrays])


def executor_call(on: Session, effort: Effort) -> float:
    return measure.rate(effort, lambda: on.executor.submit(tasks.echo, 1).result(), gives=1)


def executor_in_flight(on: Session, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda: on.executor.map(tasks.echo, BATCH))


def executor_asyncio(on: Session, effort: Effort) -> float:
    async def run() -> list[int]:
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(on.executor, tasks.echo, number) for number in BATCH))

    with asyncio.Runner() as runner:
        return measure.batch_rate(effort, lambda: runner.run(run()))


def executor_large(on: Session, effort: Effort) -> float:
    return large_rate(effort, on.executor.map)


def executor_large_written(on: Session, effort: Effort) -> float:
    return large_rate(effort, on.executor.map, work.doubled_in_place)


def map_small(on: Session, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda: on.map(tasks.echo, BATCH))


def map_large(on: Session, effort: Effort) -> float:
    return large_rate(effort, on.map)
