"""The workloads for Shoal and for Ray, which run the same code."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.compare import measure, tasks
from benchmarks.compare.measure import ACTORS, BATCH, CALLERS, CORES, Effort

# Shoal runs with its defaults. Ray is spared the dashboard and the task events that feed it.
_INIT: dict[str, dict[str, object]] = {
    "shoal": {},
    "ray": {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"},
}
_OPTIONS: dict[str, dict[str, object]] = {"shoal": {}, "ray": {"enable_task_events": False}}


@contextmanager
def session(system: str, **settings: object) -> Iterator[Any]:
    ray = importlib.import_module(system)
    ray.init(**_INIT[system], **settings)
    try:
        start_workers(ray)
        yield ray
    finally:
        ray.shutdown()


def start_workers(ray: Any) -> None:
    """Give every core its worker before anything is measured."""
    spin = remote(ray, tasks.spin)
    ray.get([spin.remote(0.2) for _ in range(2 * CORES)])


def first_result(system: str) -> float:
    return measure.seconds_to_result(
        f"import {system} as ray\nray.init(**{_INIT[system]})\nresult = ray.get(ray.remote(lambda: 1).remote())"
    )


def remote(ray: Any, target: object) -> Any:
    options = _OPTIONS[ray.__name__]
    return ray.remote(**options)(target) if options else ray.remote(target)


def one_at_a_time(ray: Any, effort: Effort, echo: Any) -> float:
    return measure.rate(effort, lambda: ray.get(echo.remote(1)), gives=1)


def in_flight(ray: Any, effort: Effort, echo: Any) -> float:
    return measure.batch_rate(effort, lambda batch: ray.get([echo.remote(number) for number in batch]))


def ready_actors(ray: Any, count: int) -> list[Any]:
    actor_class = remote(ray, tasks.Echo)
    actors = [actor_class.remote() for _ in range(count)]
    measure.expect(ray.get([actor.echo.remote(1) for actor in actors]), [1] * count)
    return actors


def task(ray: Any, effort: Effort) -> float:
    return one_at_a_time(ray, effort, remote(ray, tasks.echo))


def tasks_in_flight(ray: Any, effort: Effort) -> float:
    return in_flight(ray, effort, remote(ray, tasks.echo))


def actor_call(ray: Any, effort: Effort) -> float:
    [actor] = ready_actors(ray, 1)
    return one_at_a_time(ray, effort, actor.echo)


def actor_calls_in_flight(ray: Any, effort: Effort) -> float:
    [actor] = ready_actors(ray, 1)
    return in_flight(ray, effort, actor.echo)


def async_actor(ray: Any, effort: Effort) -> float:
    actor = remote(ray, tasks.AsyncEcho).remote()
    return in_flight(ray, effort, actor.echo)


def _shared_rate(ray: Any, effort: Effort, callers: list[Any]) -> float:
    """The rate of a batch, of which each caller makes its share of the calls."""
    calls = len(effort.batch)
    return measure.rate(effort, lambda: sum(ray.get([each.remote(effort.share) for each in callers])), calls, calls)


def many_to_many(ray: Any, effort: Effort) -> float:
    class Caller:
        def __init__(self, actors: list[Any]) -> None:
            self.actors = actors

        def call(self, share: range) -> int:
            return sum(ray.get([self.actors[number % CALLERS].echo.remote(1) for number in share]))

    actors, caller_class = ready_actors(ray, CALLERS), remote(ray, Caller)
    callers = [caller_class.remote(actors) for _ in range(CALLERS)]
    return _shared_rate(ray, effort, [caller.call for caller in callers])


def nested(ray: Any, effort: Effort) -> float:
    child = remote(ray, tasks.echo)
    parent = remote(ray, lambda share: sum(ray.get([child.remote(1) for _ in share])))
    return _shared_rate(ray, effort, [parent] * CALLERS)


def recursion(ray: Any, effort: Effort) -> float:
    fib: Any = remote(ray, lambda n: n if n < 2 else sum(ray.get([fib.remote(n - 1), fib.remote(n - 2)])))
    golden = (1 + 5**0.5) / 2  # the ratio of each level's calls to the last one's
    depth = 10 + round(math.log(effort.scale, golden))
    result, following = (round(golden**n / 5**0.5) for n in (depth, depth + 1))
    return measure.rate(effort, lambda: ray.get(fib.remote(depth)), 2 * following - 1, gives=result)


def chain(ray: Any, effort: Effort) -> float:
    increment = remote(ray, tasks.increment)

    def run() -> Any:
        last = 0
        for _ in effort.share:
            last = increment.remote(last)
        return ray.get(last)

    return measure.rate(effort, run, len(effort.share), gives=len(effort.share))


def small_put(ray: Any, effort: Effort) -> float:
    share = effort.share

    def run() -> None:
        for number in share:
            ray.put(number)

    return measure.rate(effort, run, len(effort.share))


def small_get(ray: Any, effort: Effort) -> float:
    refs = [ray.put(number) for number in effort.batch]
    return measure.batch_rate(effort, lambda _: map(ray.get, refs))


def wait(ray: Any, effort: Effort) -> float:
    echo = remote(ray, tasks.echo)

    def as_they_finish(batch: range) -> Iterator[int]:
        pending = [echo.remote(number) for number in batch]
        while pending:
            [ready], pending = ray.wait(pending)
            yield ray.get(ready)

    return measure.batch_rate(effort, as_they_finish)


def large_put(ray: Any, effort: Effort) -> float:
    return measure.array_rate(effort, ray.put)


def start_actors(ray: Any, effort: Effort) -> float:
    held: list[Any] = []  # so that ending them is not timed
    return measure.elapsed(lambda: held.extend(ready_actors(ray, ACTORS)))


def idle_memory(ray: Any, effort: Effort) -> float:
    return measure.settled_memory() / 1e6


def actor_memory(ray: Any, effort: Effort) -> float:
    return measure.memory_added(lambda: ready_actors(ray, ACTORS)) / ACTORS / 1e6


def mixed(ray: Any, effort: Effort) -> float:
    spin, lengths = remote(ray, tasks.spin), measure.mixed_lengths()
    return measure.elapsed(lambda: ray.get([spin.remote(length) for length in lengths]))


def queued_memory(ray: Any, effort: Effort) -> float:
    occupy, echo = remote(ray, tasks.occupy), remote(ray, tasks.echo)
    _running = [occupy.remote() for _ in range(CORES)]
    return measure.memory_added(lambda: [echo.remote(number) for number in range(effort.tasks)]) / effort.tasks


def dropped_memory(ray: Any, effort: Effort) -> float:
    kilobyte = remote(ray, tasks.kilobyte)

    def run() -> None:
        for number in BATCH[::2]:  # dropped while pending
            kilobyte.remote(number)
        ray.get([kilobyte.remote(number) for number in BATCH[1::2]])

    return measure.growth_per_task(effort, run)
