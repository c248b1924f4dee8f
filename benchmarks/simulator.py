"""The time and the memory of `shoal simulate`, as a workload grows tenfold.

    python -m benchmarks.simulator [--accasim PYTHON] [--sizes 3]

The workloads are made up, from a fixed seed. Each run is the whole command, from its start until it has written the
schedule. Its growth is that of what a job adds to a run of one job.

The peer is AccaSim, which replays Standard Workload Format. Give an interpreter that has it (`pip install accasim`). It
runs first-in-first-out, its quickest policy, and EASY backfilling, the nearest to Shoal's, and the quicker one counts.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

TARGET_RATIO = 2
TARGET_GROWTH = 2  # of the time or the memory for each job, at ten times as many
JOBS = 1000
NODES = 32
CPUS, GPUS = 16, 8  # of a node
LOAD = 0.8
MEAN_SECONDS = 3600
QUEUES = {"vision": 40, "speech": 30, "robotics": 20, "teaching": 10}
_ACCASIM = """
import collections.abc, sys
collections.Mapping = collections.abc.Mapping  # where it was before Python 3.10
from accasim.base import allocator_class, scheduler_class, simulator_class
policy = getattr(scheduler_class, sys.argv[1])(allocator_class.FirstFit())
simulator = simulator_class.Simulator("jobs.swf", "system.json", policy, RESULTS_FOLDER_PATH="results")
simulator.start_simulation()
assert simulator.dispatched_jobs == int(sys.argv[2])
"""


class Workload(NamedTuple):
    title: str
    swf: bool = False  # CPUs alone, in one queue; otherwise GPUs, in queues that take their shares back
    more_nodes: bool = False  # the cluster grows with the jobs
    at_once: bool = False  # all are submitted at the start


WORKLOADS = {
    "log": Workload("A log in Standard Workload Format", swf=True),
    "queues": Workload("GPU jobs in four queues"),
    "nodes": Workload("The same, on a cluster that grows with them", more_nodes=True),
    "backlog": Workload("The same, all submitted at once", at_once=True),
}


def arrivals(count: int, capacity: int, sizes: dict[float, int]) -> Iterator[tuple[int, int, float, random.Random]]:
    """The submit time, duration and size of jobs that offer `LOAD`."""
    chance, now = random.Random(0), 0.0
    mean_size = sum(size * weight for size, weight in sizes.items()) / sum(sizes.values())
    for size in chance.choices(list(sizes), list(sizes.values()), k=count):
        now += chance.expovariate(LOAD * capacity / mean_size / MEAN_SECONDS)
        yield round(now), 1 + round(chance.expovariate(1 / MEAN_SECONDS)), size, chance


def write(folder: Path, workload: Workload, count: int) -> list[str]:
    """Gives the options of the command."""
    nodes = NODES * (max(1, count // JOBS) if workload.more_nodes else 1)
    node_rows = (f"node-{index},{CPUS},512GiB,{0 if workload.swf else GPUS}\n" for index in range(nodes))
    (folder / "nodes.csv").write_text("name,cpus,memory,gpus\n" + "".join(node_rows))
    if workload.swf:
        system = {"groups": {"node": {"core": CPUS, "mem": 512 * 2**20}}, "resources": {"node": nodes}}
        (folder / "system.json").write_text(json.dumps(system))
        sizes: dict[float, int] = {1: 30, 2: 15, 4: 15, 8: 15, 16: 12, 32: 8, 64: 4, 128: 1}
        with (folder / "jobs.swf").open("w") as file:
            for number, (submit, duration, cpus, chance) in enumerate(arrivals(count, nodes * CPUS, sizes), 1):
                limit, user = 900 * (1 + round(duration * chance.uniform(1, 3)) // 900), chance.randrange(50)
                print(
                    number,
                    submit,
                    -1,
                    duration,
                    cpus,
                    -1,
                    1024,
                    cpus,
                    limit,
                    1024,
                    1,
                    user,
                    *[1] * 4,
                    -1,
                    -1,
                    file=file,
                )
        return ["--nodes", "nodes.csv", "--jobs", "jobs.swf"]
    queues = (f'[[queue]]\nname = "{name}"\nguarantee = "{share}%"\n' for name, share in QUEUES.items())
    (folder / "queues.toml").write_text("".join(queues))
    with (folder / "jobs.csv").open("w") as file:
        print("name,submit,duration,cpus,memory,gpus,nodes,queue,user", file=file)
        sizes = {0.5: 10, 1: 50, 2: 20, 4: 10, 8: 8, 16: 2}
        for number, (submit, duration, size, chance) in enumerate(arrivals(count, nodes * GPUS, sizes)):
            gpus, [queue] = min(size, GPUS), chance.choices(list(QUEUES), list(QUEUES.values()))
            amounts = f"{2 * gpus:g},{32 * gpus:g}GiB,{gpus:g},{size / gpus:g}"
            when, user = 0 if workload.at_once else submit, f"{queue}{chance.randrange(10)}"
            print(f"job-{number},{when},{duration},{amounts},{queue},{user}", file=file)
    return ["--nodes", "nodes.csv", "--jobs", "jobs.csv", "--config", "queues.toml"]


def cost(folder: Path, command: Sequence[str]) -> tuple[float, float]:
    """CPU seconds, and megabytes at the peak."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode or "Not completed" in text:
        sys.exit(f"{command[0]} did not replay every job:\n{text[-3000:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(workload: Workload, counts: Sequence[int], accasim: str | None) -> bool:
    """Tells whether the targets are met."""
    print(f"{workload.title}:")
    met, costs = True, {}
    for count in (1, *counts):
        with tempfile.TemporaryDirectory() as name:
            options = write(folder := Path(name), workload, count)
            command = [sys.executable, "-m", "shoal", "simulate", *options, "--out", "schedule.csv"]
            seconds, megabytes = costs[count] = cost(folder, command)
            line = f"{count:>9,} jobs: {seconds:6.2f} s, {megabytes:4.0f} MB"
            if count // 10 in counts:
                time, memory = (
                    (large - idle) / max(small - idle, noise) / 10
                    for idle, small, large, noise in zip(
                        costs[1], costs[count // 10], costs[count], (0.1, 2), strict=True
                    )
                )
                line += f"; for each job {time:.2f}x the time and {memory:.2f}x the memory"
                met &= max(time, memory) <= TARGET_GROWTH
            if accasim and workload.swf and count > 1:
                policies = "FirstInFirstOut", "EASYBackfilling"
                peer = min(cost(folder, [accasim, "-c", _ACCASIM, policy, str(count)]) for policy in policies)
                line += f"; AccaSim {peer[0]:.2f} s, {peer[1]:.0f} MB: {peer[0] / seconds:.1f}x as long"
                met &= peer[0] / seconds >= TARGET_RATIO
        print(line, flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accasim", metavar="PYTHON", type=os.path.abspath)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument(
        "--sizes", type=int, choices=(1, 2, 3), default=2, help=f"tenfold steps from {JOBS:,} jobs (default: 2)"
    )
    args = parser.parse_args()
    counts = [JOBS * 10**power for power in range(args.sizes)]
    verdicts = [measure(WORKLOADS[name], counts, args.accasim) for name in args.workloads]
    print(f"Targets: at most {TARGET_GROWTH}x for each job at ten times as many, and {TARGET_RATIO}x AccaSim's speed.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
