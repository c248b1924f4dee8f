"""Four nodes of one CPU each, and a program on a fifth that has none. All share the machine's cores."""

from contextlib import AbstractContextManager
from typing import Any

from benchmarks.compare import measure, on_ray_api, on_ray_cluster, tasks
from benchmarks.compare.interfaces import work
from benchmarks.compare.measure import Effort
from benchmarks.compare.scale.work import length, pieces, total_length

_NODES = range(4)


def session(system: str) -> AbstractContextManager[Any]:
    return on_ray_cluster.session(system, [{"num_cpus": 1, "resources": {f"node{n}": 100}} for n in _NODES])


def _on_each(ray: Any, function: Any, **options: Any) -> list[Any]:
    return [on_ray_api.remote(ray, function).options(resources={f"node{n}": 1}, **options) for n in _NODES]


def spread_burst(ray: Any, effort: Effort) -> float:
    echo, burst = on_ray_api.remote(ray, tasks.echo).options(scheduling_strategy="SPREAD"), range(8 * effort.scale)
    return measure.rate(effort, lambda: ray.get([echo.remote(n) for n in burst]), len(burst), gives=list(burst))


def _shuffle(ray: Any, effort: Effort, size: int) -> float:
    """Megabytes a second, as each of 16 tasks takes one piece from each of 16 others."""
    count, size = 4 * len(_NODES), size * effort.scale
    makers, readers = _on_each(ray, pieces, num_returns=count) * 4, _on_each(ray, total_length) * 4

    def run() -> int:
        columns = zip(*(maker.remote(count, size) for maker in makers), strict=True)
        return sum(ray.get([reader.remote(*column) for reader, column in zip(readers, columns, strict=True)]))

    return measure.rate(effort, run, count * count * size / 1e6, gives=count * count * size)


def shuffle_small(ray: Any, effort: Effort) -> float:
    return _shuffle(ray, effort, 1000)


def shuffle_large(ray: Any, effort: Effort) -> float:
    return _shuffle(ray, effort, 200_000)


def broadcast(ray: Any, effort: Effort) -> float:
    array, readers = work.large_array(effort.scale), _on_each(ray, length)

    def run() -> list[int]:
        ref = ray.put(array)
        return list(ray.get([reader.remote(ref) for reader in readers]))

    return measure.rate(effort, run, len(readers) * array.nbytes / 1e6, gives=[len(array)] * len(readers))
