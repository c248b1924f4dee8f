"""Grants a second on one core, and how the cost of a grant grows with the cluster and with the backlog.

    python -m benchmarks.scheduler_speed

The cluster has three kinds of node, 200 queues in two levels, and 10,000 applications of 2,000 users. Requests come in
about 100 sizes: CPUs alone, fractions of a card and up to 8 cards. Each step releases a few leases at random, submits
as many new requests and runs a pass, and each request is withdrawn once it is served. All of that is timed, as CPU
time, with the garbage collector on. The scheduler's clock runs as if it made 10,000 grants a second.

Without a backlog the cluster is kept 90% full. With one it is as full as it can be, and so many requests always wait.
The exit status is 1 if a target is missed.
"""

import argparse
import random
import statistics
import sys
import time
from itertools import count

from shoal.head.main import collect_seldom
from shoal.model.config import from_dict
from shoal.model.nodes import Gpu, NodeSpec
from shoal.model.resources import Resources
from shoal.scheduler import Evict, Grant, Request, Scheduler

GIB = 2**30
TARGET_RATE = 10_000
TARGET_GROWTH = 2
APPLICATIONS = 10_000
HARDWARE = [(64, 256, 0), (64, 512, 4), (96, 768, 8), (96, 768, 8)]  # CPUs, GiB, GPUs
GPU_WEIGHTS = {0: 40, 0.25: 6, 0.5: 10, 1: 30, 2: 8, 4: 4, 8: 2}


def sizes() -> dict[Resources, float]:
    weights = {}
    for gpus, weight in GPU_WEIGHTS.items():
        for cpus in [cpus * (gpus or 1) for cpus in (2, 4, 8, 10, 12)]:
            for gib_per_cpu in (2, 4, 6):
                weights[Resources.of(cpus, cpus * gib_per_cpu * GIB, gpus)] = float(weight)
    return weights


class Load:
    def __init__(self, nodes: int, backlog: int, batch: int) -> None:
        self.rng = random.Random(0)
        self.batch = batch
        self.backlog = backlog
        self.now = 0.0
        self.ids = count()
        self.running: list[int] = []
        self.waiting = self.gpus = self.cpus = 0
        weights = sizes()
        apps = [f"app{index}" for index in range(APPLICATIONS)]
        drawn = self.rng.choices(list(weights), list(weights.values()), k=200_000)
        self.draws = [(self.rng.choice(apps), size) for size in drawn]

        parents = [{"name": f"org{parent}", "weight": 1 + parent % 3} for parent in range(20)]
        leaves = [{"name": f"org{leaf % 20}.team{leaf}", "weight": 1 + leaf // 20 % 4} for leaf in range(200)]
        self.scheduler = Scheduler(from_dict({"queue": parents + leaves}))
        for index in range(nodes):
            cpus, gib, gpus = HARDWARE[index % len(HARDWARE)]
            cards = tuple(Gpu(card, str(card)) for card in range(gpus))
            self.scheduler.add_node(NodeSpec(f"node{index}", Resources.of(cpus, gib * GIB, gpus), cards), 0)
        for index, app in enumerate(apps):
            self.scheduler.add_application(app, f"user{index % 2000}", (), f"team{index % 200}", 0, 0)
        self.capacity = self.scheduler.capacity()
        while self.fullness() < 0.9 or self.waiting < backlog:
            self.submit(max(batch, nodes // 20))
            self.run_pass()

    def fullness(self) -> float:
        return max(self.gpus / self.capacity.gpus, self.cpus / self.capacity.cpus)

    def submit(self, requests: int) -> None:
        for _ in range(requests):
            id = next(self.ids)
            self.scheduler.submit(Request(id, *self.draws[id % len(self.draws)]), 1, self.now)
        self.waiting += requests

    def release(self, lease_id: int) -> None:
        if lease := self.scheduler.leases.get(lease_id):
            self.gpus -= lease.resources.gpus
            self.cpus -= lease.resources.cpus
            self.scheduler.release(lease_id, self.now)

    def run_pass(self) -> int:
        grants = 0
        for action in self.scheduler.schedule(self.now):
            if isinstance(action, Grant):
                lease = action.lease
                self.running.append(lease.id)
                self.gpus += lease.resources.gpus
                self.cpus += lease.resources.cpus
                self.scheduler.withdraw(lease.request.id)
                grants += 1
            elif isinstance(action, Evict):
                self.release(action.lease.id)
        self.waiting -= grants
        self.now += grants / TARGET_RATE
        return grants

    def churn(self, grants: int) -> float:
        """Go on for so many grants, and give the CPU seconds for each."""
        running, made, start = self.running, 0, time.process_time()
        while made < grants:
            for _ in range(self.batch if self.backlog or self.fullness() >= 0.9 else 0):
                index = int(self.rng.random() * len(running))
                running[index], running[-1] = running[-1], running[index]
                self.release(running.pop())
            if self.backlog:
                self.submit(max(0, self.backlog - self.waiting))
            elif self.fullness() < 0.9:
                self.submit(self.batch)
            made += self.run_pass()
        return (time.process_time() - start) / made


def measure(nodes: int, backlog: int, batch: int, grants: int) -> float:
    load = Load(nodes, backlog, batch)
    load.churn(grants)
    cost = statistics.median(load.churn(grants) for _ in range(3))
    load.scheduler.check()
    print(
        f"{nodes:>5,} nodes, {load.fullness():4.0%} full, {load.waiting:>7,} waiting: "
        f"{cost * 1e6:6.1f} us a grant, {1 / cost:7,.0f} grants a second",
        flush=True,
    )
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=10, help="releases between two passes")
    parser.add_argument("--grants", type=int, default=15_000, help="in the warm-up and in each of three timed rounds")
    args = parser.parse_args()
    collect_seldom()  # as the head does
    small, large, short, long = (
        measure(nodes, backlog, args.batch, args.grants)
        for nodes, backlog in [(500, 0), (5000, 0), (5000, 10_000), (5000, 100_000)]
    )
    print(f"Grants a second at 5,000 nodes: {1 / large:,.0f} (target: {TARGET_RATE:,} or more)")
    print(f"Cost from 500 to 5,000 nodes: {large / small:.2f}x (target: at most {TARGET_GROWTH}x)")
    print(f"Cost from 10,000 to 100,000 waiting: {long / short:.2f}x (target: at most {TARGET_GROWTH}x)")
    return int(1 / large < TARGET_RATE or max(large / small, long / short) > TARGET_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
