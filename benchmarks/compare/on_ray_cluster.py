"""The workloads across nodes, for Shoal and for Ray, each on its own test cluster.

There are two nodes. The program runs on one that has no CPUs, so every task and actor is on the other.
Shoal has TLS on every link, as always. Ray has neither TLS nor its token authentication.
"""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from benchmarks.compare import measure, on_ray_api, tasks
from benchmarks.compare.measure import CORES, TRANSFER_BYTES, Effort

Nodes = Sequence[dict[str, Any]]

_STORE: dict[str, Any] = {"object_store_memory": 2 * TRANSFER_BYTES - 1}  # each array lands where the last did
_NEAR: dict[str, Any] = {"num_cpus": 0}
_FAR: dict[str, Any] = {"num_cpus": CORES, "resources": {"custom": 100}}
_GROUPS = 100  # at once, each of one small bundle, as in `ray microbenchmark`


def _start_shoal(cleanup: ExitStack, others: Nodes) -> None:
    import shoal
    from shoal.testing import Cluster

    cluster = cleanup.enter_context(Cluster())
    near = cluster.add_node(**_NEAR, **_STORE)
    for node in others:
        cluster.add_node(**node, **_STORE)
    shoal.init(near.address)


def _start_ray(cleanup: ExitStack, others: Nodes) -> None:
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(enable_token_auth=False)
    cleanup.callback(cluster.shutdown)
    for node in _NEAR, *others:  # the program runs on the first
        cluster.add_node(**node, **_STORE, include_dashboard=False, node_ip_address="127.0.0.1")
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    cleanup.callback(ray.shutdown)


@contextmanager
def session(system: str, others: Nodes = (_FAR,)) -> Iterator[Any]:
    ray = importlib.import_module(system)
    with ExitStack() as cleanup:
        {"shoal": _start_shoal, "ray": _start_ray}[system](cleanup, others)
        on_ray_api.start_workers(ray)
        yield ray


def _elsewhere(ray: Any, target: Any) -> Any:
    """Ray's actors need no CPU, so they have to be sent to the other node."""
    return on_ray_api.remote(ray, target).options(resources={"custom": 1})


far_task = on_ray_api.task
far_tasks_in_flight = on_ray_api.tasks_in_flight


def far_actor_call(ray: Any, effort: Effort) -> float:
    actor = _elsewhere(ray, tasks.Echo).remote()
    return on_ray_api.one_at_a_time(ray, effort, actor.echo)


def far_actor_calls_in_flight(ray: Any, effort: Effort) -> float:
    actor = _elsewhere(ray, tasks.Echo).remote()
    return on_ray_api.in_flight(ray, effort, actor.echo)


def _transfer(ray: Any, size: int) -> float:
    """The seconds that `get` takes for an array that is already in the other node's store."""
    ref = on_ray_api.remote(ray, tasks.pattern).remote(size)
    ray.wait([ref], fetch_local=False)
    return measure.arrival(lambda: ray.get(ref), size)


def transfer_fresh(ray: Any, effort: Effort) -> float:
    return measure.fresh_transfer_rate(partial(_transfer, ray))


def transfer_reused(ray: Any, effort: Effort) -> float:
    return measure.reused_transfer_rate(effort, partial(_transfer, ray))


def _groups_rate(ray: Any, effort: Effort, count: int) -> float:
    def run() -> int:
        groups = [ray.util.placement_group([{"custom": 0.001}]) for _ in range(count)]
        ready = sum(group.wait(timeout_seconds=30) for group in groups)
        for group in groups:
            ray.util.remove_placement_group(group)
        return ready

    return measure.rate(effort, run, count, gives=count)


def group(ray: Any, effort: Effort) -> float:
    return _groups_rate(ray, effort, 1)


def groups_in_flight(ray: Any, effort: Effort) -> float:
    return _groups_rate(ray, effort, _GROUPS * effort.scale)
