"""Four times as much data as the store holds."""

from contextlib import AbstractContextManager
from typing import Any

from benchmarks.compare import measure, on_ray_api
from benchmarks.compare.interfaces import work
from benchmarks.compare.measure import Effort

_STORE, _EACH = 100_000_000, 10_000_000


def session(system: str) -> AbstractContextManager[Any]:
    return on_ray_api.session(system, object_store_memory=_STORE)


def spilling(ray: Any, effort: Effort) -> float:
    array, count = work.ones(_EACH), 4 * _STORE // _EACH * effort.scale

    def run() -> int:
        return sum(work.total(ray.get(ref)) for ref in [ray.put(array) for _ in range(count)])

    return measure.rate(effort, run, count * _EACH / 1e6, gives=count * len(array))
