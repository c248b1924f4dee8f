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
    """Calls a second that each double a large array. One that is scaled up counts as so many calls."""
    arrays = [work.large_array(effort.scale) for _ in range(work.LARGE_CALLS)]

    def run() -> list[int]:
        return [each if isinstance(each, int) else work.total(each) for each in map(function, arrays)]

    return measure.rate(effort, run, len(arrays) * effort.scale, gives=[2 * len(array) for array in arrays])


def executor_call(on: Session, effort: Effort) -> float:
    return measure.rate(effort, lambda: on.executor.submit(tasks.echo, 1).result(), gives=1)


def executor_in_flight(on: Session, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: on.executor.map(tasks.echo, batch))


def executor_asyncio(on: Session, effort: Effort) -> float:
    async def run(batch: range) -> list[int]:
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(on.executor, tasks.echo, number) for number in batch))

    with asyncio.Runner() as runner:
        return measure.batch_rate(effort, lambda batch: runner.run(run(batch)))


def _echo_rate(on: Session, effort: Effort, values: list[Any]) -> float:
    """Calls a second that each send a value there and back, in bursts of all these."""
    values = values * effort.scale

    def run() -> list[int]:
        echoes: Iterable[Any] = on.executor.map(tasks.echo, values)
        return [len(each) for each in echoes]

    return measure.rate(effort, run, len(values), gives=[len(value) for value in values])


def executor_tiny_arrays(on: Session, effort: Effort) -> float:
    return _echo_rate(on, effort, [work.ones(64)] * len(BATCH))


def executor_burst_20k(on: Session, effort: Effort) -> float:
    return _echo_rate(on, effort, [work.ones(20_000)] * 16)


def executor_burst_200k(on: Session, effort: Effort) -> float:
    return _echo_rate(on, effort, [work.ones(200_000)] * 16)


def executor_burst_uneven(on: Session, effort: Effort) -> float:
    """No two arrays in a burst are of one size."""
    return _echo_rate(on, effort, [work.ones(100_000 + number * 77_777 % 200_000) for number in range(16)])


def executor_objects(on: Session, effort: Effort) -> float:
    return _echo_rate(on, effort, [work.dates()] * work.LARGE_CALLS)


def executor_large(on: Session, effort: Effort) -> float:
    return large_rate(effort, on.executor.map)


def executor_large_written(on: Session, effort: Effort) -> float:
    return large_rate(effort, on.executor.map, work.doubled_in_place)


def map_small(on: Session, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: on.map(tasks.echo, batch))


def map_large(on: Session, effort: Effort) -> float:
    return large_rate(effort, on.map)
