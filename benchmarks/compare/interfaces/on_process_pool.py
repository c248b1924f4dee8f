"""`util.multiprocessing.Pool`, beside Ray's and the standard one."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from benchmarks.compare import measure, on_pool, on_ray_api, tasks
from benchmarks.compare.interfaces.on_executor import large_rate
from benchmarks.compare.measure import CORES, Effort


@contextmanager
def session(system: str) -> Iterator[Any]:
    if system == "pool":
        with on_pool.session(system) as pool:
            yield pool
    else:
        make = import_module(f"{system}.util.multiprocessing").Pool
        with on_ray_api.session(system), make(CORES, ray_remote_args=on_ray_api._OPTIONS[system]) as pool:
            yield pool


pool_apply = on_pool.task
pool_in_flight = on_pool.tasks_in_flight


def pool_imap(pool: Any, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: pool.imap(tasks.echo, batch))


def pool_map(pool: Any, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: pool.map(tasks.echo, batch))


def pool_large(pool: Any, effort: Effort) -> float:
    return large_rate(effort, pool.map)
