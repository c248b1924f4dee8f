"""The lease API beside Ray's placement groups, each on a cluster that the program starts.

    python -m benchmarks.leases [--systems shoal ray]

To reserve is to get room and give it back: a lease, or a group of one bundle. To run is to start `true` in such room
and learn its exit status. Ray starts it from a task. It ends a group's workers with the group, so for many commands it
is allowed one group for them all, where Shoal takes a lease for each. Each workload of many is run at ten times the
size as well. The exit status is 1 if a target is missed.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.compare import measure, on_ray_api, runner
from benchmarks.compare.measure import CORES, Effort

TARGET_RATIO = 2
TARGET_GROWTH = 2  # of the time or the memory for each lease, at ten times as many
MANY = 100
SLIVER = 0.0001  # of a CPU: 10,000 fit in one


class OnShoal:
    def __init__(self, app: Any) -> None:
        self._app = app

    def _ask(self, count: int, cpus: float) -> None:
        from shoal import LeaseRequest

        for index in range(count):  # each is a request of its own, as each group is
            self._app.add_request(LeaseRequest(num_cpus=cpus, request_id=index))

    def reserve(self, count: int) -> list[Any]:
        self._ask(count, SLIVER)
        leases: list[Any] = []
        while len(leases) < count:
            leases += self._app.allocate(wait=10).leases
        return leases

    def free(self, leases: list[Any]) -> None:
        """Like Ray's removal, it does not wait for the room to be free."""
        for lease in leases:
            self._app.release(lease)
            self._app.remove_request(lease.request)
        self._app.allocate()

    def run(self, count: int) -> list[int]:
        self._ask(count, 1)
        statuses: list[int] = []
        while len(statuses) < count:
            news = self._app.allocate(wait=10)
            for lease in news.leases:
                self._app.launch(lease, ["true"])
                self._app.remove_request(lease.request)
            statuses += [ended.status for ended in news.ended if ended.status >= 0]
        return statuses


class OnRay:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._call = on_ray_api.remote(ray, lambda: subprocess.call(["true"]))

    def reserve(self, count: int) -> list[Any]:
        groups = [self._ray.util.placement_group([{"CPU": SLIVER}]) for _ in range(count)]
        measure.expect(sum(group.wait(timeout_seconds=300) for group in groups), count)
        return groups

    def free(self, groups: list[Any]) -> None:
        for group in groups:
            self._ray.util.remove_placement_group(group)

    def run(self, count: int) -> list[int]:
        ray = self._ray
        group = ray.util.placement_group([{"CPU": min(count, CORES)}])
        inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
        call = self._call.options(scheduling_strategy=inside)
        statuses: list[int] = ray.get([call.remote() for _ in range(count)])
        self.free([group])
        return statuses


Rooms = OnShoal | OnRay


@contextmanager
def session(system: str) -> Iterator[Rooms]:
    if system == "ray":
        with on_ray_api.session(system) as ray:
            yield OnRay(ray)
    else:
        import shoal

        with shoal.Application("benchmark", address="local") as app:
            yield OnShoal(app)


def reserve_one(rooms: Rooms, effort: Effort) -> float:
    return measure.rate(effort, lambda: rooms.free(rooms.reserve(1)))


def run_one(rooms: Rooms, effort: Effort) -> float:
    return measure.rate(effort, lambda: rooms.run(1), gives=[0])


def _batches(effort: Effort, work: Any) -> float:
    """Leases a second. A batch that takes long is timed once."""
    count = MANY * effort.scale
    work(CORES)
    seconds = measure.elapsed(lambda: work(count))
    return count / seconds if seconds > effort.seconds else measure.rate(effort, lambda: work(count), count)


def reserve_many(rooms: Rooms, effort: Effort) -> float:
    return _batches(effort, lambda count: rooms.free(rooms.reserve(count)))


def run_many(rooms: Rooms, effort: Effort) -> float:
    return _batches(effort, lambda count: measure.expect(rooms.run(count), [0] * count))


def reserve_beside_many(rooms: Rooms, effort: Effort) -> float:
    held = rooms.reserve(MANY * effort.scale)
    rate = reserve_one(rooms, effort)
    rooms.free(held)
    return rate


def memory(rooms: Rooms, effort: Effort) -> float:
    """Bytes for each, over all processes."""
    rooms.run(1)
    held: list[Any] = []
    added = measure.memory_added(lambda: held.extend(rooms.reserve(MANY * effort.scale)))
    rooms.free(held)
    return added / len(held)


TITLES = {  # memory is first, before other workloads have left room in the heaps
    memory: "Bytes a lease, with {:,} held",
    reserve_one: "Reserve one at a time",
    run_one: "Run one at a time",
    reserve_many: "Reserve {:,} at once",
    reserve_beside_many: "Reserve one, with {:,} held",
    run_many: "Run {:,} in turn",
}


def figures(system: str, scale: int, seconds: float) -> dict[Any, float]:
    chosen = [workload for workload, title in TITLES.items() if scale == 1 or "{" in title]
    if system == "ray":
        chosen.remove(memory)  # what its groups add is lost among the workers that it starts and ends
    if scale > 10:
        chosen.remove(run_many)  # what grows there is what grows in `reserve_many`
    names = [f"benchmarks.leases:{workload.__name__}" for workload in chosen]
    return dict(zip(chosen, runner.run(system, names, Effort(seconds, 0, scale=scale)), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--systems", nargs="+", choices=["shoal", "ray"], default=["shoal", "ray"])
    parser.add_argument("--seconds", type=float, default=1, help="for which a rate is timed (default: 1)")
    args = parser.parse_args()
    scales = {"shoal": (1, 10, 100), "ray": (1, 10)}
    found = {(each, scale): figures(each, scale, args.seconds) for each in args.systems for scale in scales[each]}

    missed = False
    print(f"{'A second, unless stated':<34}{'Shoal':>9}{'Ray':>9}{'Lead':>8}{'Cost at 10x':>13}")
    for workload, title in TITLES.items():
        for scale in scales["shoal"]:
            ours, theirs, smaller = (
                found.get(key, {}).get(workload) for key in (("shoal", scale), ("ray", scale), ("shoal", scale // 10))
            )
            if ours is None and theirs is None:
                continue
            sign = -1 if workload is memory else 1
            # The memory of a few leases may come out as none.
            lead, growth = (
                (one / other) ** sign if one and other and min(one, other) > 0 else None
                for one, other in ((ours, theirs), (smaller, ours))
            )
            short = (lead is not None and lead < TARGET_RATIO) or (growth is not None and growth > TARGET_GROWTH)
            missed |= short
            cells = zip((ours, theirs, lead, growth), ("{:9,.0f}", "{:9,.0f}", "{:7.1f}x", "{:12.2f}x"), strict=True)
            row = "".join(" " * len(form.format(0)) if cell is None else form.format(cell) for cell, form in cells)
            print(f"{title.format(MANY * scale):<34}{row}{'  MISSED' * short}".rstrip())
    print(f"Targets: a lead of {TARGET_RATIO}x, and at most {TARGET_GROWTH}x the cost for each at ten times as many.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
