"""Large values, many refs and many callers."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.compare import measure, on_ray_api, tasks
from benchmarks.compare.interfaces.work import ones
from benchmarks.compare.measure import Effort
from benchmarks.compare.on_ray_api import remote
from benchmarks.compare.scale import work

session = on_ray_api.session


def _send_rate(ray: Any, effort: Effort, value: Any, units: float) -> float:
    length = remote(ray, work.length)
    return measure.rate(effort, lambda: ray.get(length.remote(value)), units, gives=len(value))


def _argument_rate(ray: Any, effort: Effort, size: int) -> float:
    return _send_rate(ray, effort, ones(size * effort.scale), size * effort.scale / 1e6)


def argument_1k(ray: Any, effort: Effort) -> float:
    return _argument_rate(ray, effort, 1000)


def argument_200k(ray: Any, effort: Effort) -> float:
    return _argument_rate(ray, effort, 200_000)


def argument_5m(ray: Any, effort: Effort) -> float:
    return _argument_rate(ray, effort, 5_000_000)


def argument_100m(ray: Any, effort: Effort) -> float:
    return _argument_rate(ray, effort, 100_000_000)


def argument_1g(ray: Any, effort: Effort) -> float:
    return _argument_rate(ray, effort._replace(scale=1), 1_000_000_000)


def data_frame(ray: Any, effort: Effort) -> float:
    import numpy as np
    import pandas as pd

    rows = np.arange(100_000 * effort.scale)
    frame = pd.DataFrame({"id": rows, "x": rows / 2, "y": rows / 3, "name": [f"n{row % 1000}" for row in rows]})
    echo = remote(ray, tasks.echo)
    return measure.rate(effort, lambda: len(ray.get(echo.remote(frame))), len(frame), gives=len(frame))


def small_arrays(ray: Any, effort: Effort) -> float:
    arrays = [ones(800) for _ in range(10_000 * effort.scale)]
    return _send_rate(ray, effort, arrays, len(arrays))


def closure(ray: Any, effort: Effort) -> float:
    table = ones(1_000_000 * effort.scale)

    def run() -> Any:
        return ray.get(remote(ray, lambda: len(table)).remote())

    return measure.rate(effort, run, table.nbytes / 1e6, gives=len(table))


def _refs(ray: Any, effort: Effort) -> Any:
    """As one task's results, since as many puts would take Ray longer than the workload does."""
    count = 10_000 * effort.scale
    return remote(ray, lambda: [1] * count).options(num_returns=count).remote()


def refs_in_value(ray: Any, effort: Effort) -> float:
    refs = _refs(ray, effort)
    total = remote(ray, lambda refs: sum(ray.get(refs)))
    return measure.rate(effort, lambda: ray.get(total.remote(refs)), len(refs), gives=len(refs))


def many_arguments(ray: Any, effort: Effort) -> float:
    refs, count = _refs(ray, effort), remote(ray, work.count)
    return measure.rate(effort, lambda: ray.get(count.remote(*refs)), len(refs), gives=len(refs))


def own_memory(ray: Any, effort: Effort) -> float:
    echo, batch = remote(ray, tasks.echo), range(100 * effort.scale)

    def run() -> Any:
        return ray.get([echo.options(memory=(100 + n * 37 % 1000) * 2**20).remote(n) for n in batch])

    return measure.rate(effort, run, len(batch), gives=list(batch))


def deep_nesting(ray: Any, effort: Effort) -> float:
    depth = 10 * effort.scale
    down: Any = remote(ray, lambda left: left and 1 + ray.get(down.remote(left - 1)))
    return measure.rate(effort, lambda: ray.get(down.remote(depth)), depth + 1, gives=depth)


def generator(ray: Any, effort: Effort) -> float:
    count, numbers = 1000 * effort.scale, remote(ray, work.numbers)
    return measure.rate(effort, lambda: sum(map(ray.get, numbers.remote(count))), count, gives=sum(range(count)))


def many_threads(ray: Any, effort: Effort) -> float:
    count, each, echo = 32 * effort.scale, 20, remote(ray, tasks.echo)

    def call(_: int) -> int:
        return sum(ray.get(echo.remote(1)) for _ in range(each))

    with ThreadPoolExecutor(count) as threads:
        return measure.rate(effort, lambda: sum(threads.map(call, range(count))), count * each, gives=count * each)


def many_actors(ray: Any, effort: Effort) -> float:
    """Ray would need 25 GB for 500, so it starts as many as in `start_actors`. Growth is measured up to 500."""
    count = 50 * effort.scale if effort.grow else 500 if ray.__name__ == "shoal" else measure.ACTORS
    held: list[Any] = []  # so that ending them is not timed
    return count / measure.elapsed(lambda: held.extend(on_ray_api.ready_actors(ray, count)))
