"""The workloads for Dask, each in the fastest form that its documentation gives."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.compare import measure, tasks
from benchmarks.compare.measure import ACTORS, BATCH, CALLERS, CORES, Effort

os.environ["DASK_DISTRIBUTED__ADMIN__EVENT_LOOP"] = "uvloop"
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
_CLUSTER = {"n_workers": CORES, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}


@contextmanager
def session(system: str) -> Iterator[Any]:
    from distributed import Client

    with Client(**_CLUSTER) as client:
        client.gather(client.map(tasks.spin, [0.2] * 2 * CORES, pure=False))
        yield client


def first_result(system: str) -> float:
    return measure.seconds_to_result(
        f"from distributed import Client\nclient = Client(**{_CLUSTER})\nresult = client.submit(lambda: 1).result()"
    )


def _start_actors(client: Any, count: int, actor_class: type = tasks.Echo) -> list[Any]:
    """Dask's actors share its workers' processes, where Shoal's and Ray's each have their own."""
    actors: list[Any] = client.gather([client.submit(actor_class, actor=True, pure=False) for _ in range(count)])
    measure.expect(_results([actor.echo(1) for actor in actors]), [1] * count)
    return actors


def _results(futures: list[Any]) -> list[int]:
    return [future.result() for future in futures]


def _calls_in_flight(client: Any, effort: Effort, actor_class: type) -> float:
    [actor] = _start_actors(client, 1, actor_class)
    return measure.batch_rate(effort, lambda batch: _results([actor.echo(number) for number in batch]))


def task(client: Any, effort: Effort) -> float:
    return measure.rate(effort, lambda: client.submit(tasks.echo, 1, pure=False).result(), gives=1)


def tasks_in_flight(client: Any, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: client.gather(client.map(tasks.echo, batch, pure=False)))


def actor_call(client: Any, effort: Effort) -> float:
    [actor] = _start_actors(client, 1)
    return measure.rate(effort, lambda: actor.echo(1).result(), gives=1)


def actor_calls_in_flight(client: Any, effort: Effort) -> float:
    return _calls_in_flight(client, effort, tasks.Echo)


def async_actor(client: Any, effort: Effort) -> float:
    return _calls_in_flight(client, effort, tasks.AsyncEcho)


def many_to_many(client: Any, effort: Effort) -> float:
    share, calls = effort.share, len(effort.batch)

    def call(actors: list[Any]) -> int:
        return sum(_results([actors[number % CALLERS].echo(1) for number in share]))

    everyone = [_start_actors(client, CALLERS)] * CALLERS
    return measure.rate(effort, lambda: sum(client.gather(client.map(call, everyone, pure=False))), calls, gives=calls)


def nested(client: Any, effort: Effort) -> float:
    share, calls = effort.share, len(effort.batch)

    def parent(_: int) -> int:
        from distributed import worker_client

        with worker_client() as inner:
            return sum(inner.gather(inner.map(tasks.echo, [1] * len(share), pure=False)))

    return measure.rate(
        effort, lambda: sum(client.gather(client.map(parent, range(CALLERS), pure=False))), calls, gives=calls
    )


def chain(client: Any, effort: Effort) -> float:
    def run() -> Any:
        last: Any = 0
        for _ in effort.share:
            last = client.submit(tasks.increment, last, pure=False)
        return last.result()

    return measure.rate(effort, run, len(effort.share), gives=len(effort.share))


def small_put(client: Any, effort: Effort) -> float:
    def run() -> None:
        for number in effort.share:
            client.scatter(number, hash=False)

    return measure.rate(effort, run, len(effort.share))


def small_get(client: Any, effort: Effort) -> float:
    futures = client.scatter(list(effort.batch), hash=False)
    return measure.batch_rate(effort, lambda _: [client.gather(future, direct=True) for future in futures])


def wait(client: Any, effort: Effort) -> float:
    from distributed import as_completed

    def as_they_finish(batch: range) -> Iterator[int]:
        return (result for _, result in as_completed(client.map(tasks.echo, batch, pure=False), with_results=True))

    return measure.batch_rate(effort, as_they_finish)


def large_put(client: Any, effort: Effort) -> float:
    return measure.array_rate(effort, lambda array: client.scatter(array, hash=False, direct=True))


def start_actors(client: Any, effort: Effort) -> float:
    held: list[Any] = []  # so that ending them is not timed
    return measure.elapsed(lambda: held.extend(_start_actors(client, ACTORS)))


def idle_memory(client: Any, effort: Effort) -> float:
    return measure.settled_memory() / 1e6


def actor_memory(client: Any, effort: Effort) -> float:
    return measure.memory_added(lambda: _start_actors(client, ACTORS)) / ACTORS / 1e6


def mixed(client: Any, effort: Effort) -> float:
    lengths = measure.mixed_lengths()
    return measure.elapsed(lambda: client.gather(client.map(tasks.spin, lengths, pure=False)))


def queued_memory(client: Any, effort: Effort) -> float:
    def queue() -> Any:
        futures = client.map(tasks.echo, range(effort.tasks), pure=False)
        client.who_has(futures[-1:])  # answered once the scheduler is free again
        return futures

    _running = [client.submit(tasks.occupy, pure=False) for _ in range(CORES)]
    return measure.memory_added(queue) / effort.tasks


def dropped_memory(client: Any, effort: Effort) -> float:
    # Dask does not run a task whose future is dropped early, so every result is fetched first.
    return measure.growth_per_task(effort, lambda: client.gather(client.map(tasks.kilobyte, BATCH, pure=False)))
