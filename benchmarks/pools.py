"""The autoscaler and the scheduler at 5,000 nodes, on a simulated clock.

    python -m benchmarks.pools

Four queues submit jobs of 12 sizes, and gangs, over two minutes: enough to fill a pool of GPU nodes and a pool of CPU
nodes one and a half times. Jobs run for 5 to 10 minutes, a node takes 20 s to boot, and the engines kill one node in a
hundred. The pools grow from nothing, and the run ends when they are empty again. The costs are real CPU time; they
leave out the connections, which `benchmarks.heartbeats` measures.

The exit status is 1 if work is lost, a maximum is passed or a node is left behind.
"""

import argparse
import random
import statistics
import sys

from benchmarks.pool_world import World
from shoal.model.config import from_dict
from shoal.model.placement import Strategy
from shoal.model.pools import NodePool, Slurm
from shoal.model.resources import Resources
from shoal.scheduler import Request

GiB = 2**30
QUEUES = "a", "b", "c", "d"
CPU_NODE, GPU_NODE = Resources.of(64, 256 * GiB), Resources.of(32, 256 * GiB, 4)
CPU_JOBS = [Resources.of(cpus, cpus * each * GiB) for cpus in (8, 16, 32) for each in (2, 4)]
GPU_JOBS = [Resources.of(gpus * each, gpus * 32 * GiB, gpus) for gpus in (1, 2, 4) for each in (4, 8)]
LOAD = 1.5
ARRAY = 20
GANG = 8


def submit_work(world: World, nodes: int, chance: random.Random) -> int:
    """Gives the number of leases that must finish."""
    leases = 0

    def later(size: Resources, count: int, *, gang: bool = False) -> None:
        nonlocal leases
        request = Request(leases, chance.choice(QUEUES), size)
        world.durations[request.id] = chance.uniform(300, 600)
        leases += count

        def submit() -> None:
            if gang:
                world.scheduler.submit_gang(request, [size] * count, Strategy.STRICT_SPREAD, world.now)
            else:
                world.scheduler.submit(request, count, world.now)

        world.later(chance.uniform(0, 120), submit)

    for sizes, node, resource in (CPU_JOBS, CPU_NODE, "cpus"), (GPU_JOBS, GPU_NODE, "gpus"):
        left = LOAD * nodes / 2 * getattr(node, resource)
        while left > 0:
            later(size := chance.choice(sizes), ARRAY)
            left -= ARRAY * getattr(size, resource)
    for _ in range(nodes // 250):
        later(GPU_NODE, GANG, gang=True)
    return leases


def simulate(nodes: int) -> bool:
    chance = random.Random(1)
    pools = [NodePool("gpu", Slurm(), GPU_NODE, nodes // 2), NodePool("cpu", Slurm(), CPU_NODE, nodes - nodes // 2)]
    world = World(from_dict({"queue": [{"name": name, "max": "60%"} for name in QUEUES]}), pools)
    for name in QUEUES:
        world.scheduler.add_application(name, name, (), name, 0, 0)
    leases = submit_work(world, nodes, chance)

    def kill_one() -> None:
        if world.specs:
            world.kill(chance.choice(list(world.specs)))

    for _ in range(nodes // 100):
        world.later(chance.uniform(200, 600), kill_one)
    world.run(3600, until=lambda: len(world.specs) >= nodes)
    grown, scheduling, ticks = world.now, world.scheduling, sum(world.ticks)
    world.run(7200, until=lambda: world.finished >= leases)
    done = world.now
    world.run(3600, until=lambda: not world.autoscaler.pool_of)
    world.scheduler.check()
    left = sum(len(site.running) + len(site.queued) for site in world.sites.values())
    started = sum(len(site.asked) for site in world.sites.values())
    print(f"{nodes:,} nodes, {leases:,} leases")
    print(f"  {world.peak:,} nodes had joined after {grown:.0f} s; {started:,} were started in all")
    print(f"  {world.finished:,} leases had finished after {done:.0f} s; {world.interrupted:,} were run again")
    print(f"  {left} nodes were left {world.now - done:.0f} s later")
    median, worst = statistics.median(world.ticks) * 1e3, max(world.ticks) * 1e3
    print(f"  A tick of the autoscaler: {median:.1f} ms at the median, {worst:.0f} ms at worst")
    for when, seconds, of_autoscaler, of_scheduler in (
        ("while growing", grown, ticks, scheduling),
        ("over the whole run", world.now, sum(world.ticks), world.scheduling),
    ):
        print(f"  Cores {when}: autoscaler {of_autoscaler / seconds:.3f}, scheduler {of_scheduler / seconds:.3f}")
    return world.finished == leases and world.peak <= nodes and not left


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=[5000], help="the pools' maxima together")
    sizes = parser.parse_args().nodes
    if min(sizes) < 2:
        parser.error("--nodes must be at least 2")
    return int(not all([simulate(nodes) for nodes in sizes]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
