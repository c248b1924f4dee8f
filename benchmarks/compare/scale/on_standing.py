"""A standing cluster of one node, where Shoal keeps the lineage of large results. Ray runs as it always does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.compare import measure, on_ray_api
from benchmarks.compare.interfaces import work
from benchmarks.compare.measure import CORES, Effort


@contextmanager
def _standing() -> Iterator[Any]:
    import shoal
    from shoal.testing import Cluster

    with Cluster() as cluster, shoal.init(cluster.add_node(num_cpus=CORES).address):
        on_ray_api.start_workers(shoal)
        yield shoal


def session(system: str) -> Any:
    return _standing() if system == "shoal" else on_ray_api.session(system)


standing_task = on_ray_api.task
standing_tasks_in_flight = on_ray_api.tasks_in_flight


def standing_results(ray: Any, effort: Effort) -> float:
    ones, count = on_ray_api.remote(ray, work.ones), 100 * effort.scale
    return measure.rate(effort, lambda: len(ray.get([ones.remote(200_000) for _ in range(count)])), count, gives=count)
