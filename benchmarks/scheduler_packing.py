"""How much of a GPU cluster can be allocated before fragments stop it, on Alibaba's openb trace.

    python -m benchmarks.scheduler_packing FOLDER

FOLDER holds openb_node_list_gpu_node.csv and openb_pod_list_default.csv from cluster-trace-gpu-v2023. The protocol is
that of Weng et al., "Beware of Fragmentation" (ATC 2023): shuffle the pods, add pods drawn at random until they ask for
130% of the GPUs, offer them one at a time, drop each that does not fit and end none.

`--cpu-scale` and `--memory-scale` multiply what the pods ask for, to show that the policy is not fitted to this trace.
The target is for the trace as it is; the exit status is 1 if it is missed.
"""

import argparse
import csv
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from shoal.model.config import Config
from shoal.model.nodes import Gpu, NodeSpec
from shoal.model.resources import Resources
from shoal.scheduler import Request, Scheduler

TARGET = 0.958
DEMAND = 1.3
MIB = 2**20


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_nodes(folder: Path) -> list[NodeSpec]:
    return [
        NodeSpec(
            row["sn"],
            Resources.of(int(row["cpu_milli"]) / 1000, int(row["memory_mib"]) * MIB, int(row["gpu"])),
            tuple(Gpu(index, str(index), row["model"]) for index in range(int(row["gpu"]))),
        )
        for row in read_rows(folder / "openb_node_list_gpu_node.csv")
    ]


def read_pods(folder: Path, cpu_scale: float = 1, memory_scale: float = 1) -> list[Resources]:
    return [
        Resources.of(
            int(row["cpu_milli"]) / 1000 * cpu_scale,
            int(row["memory_mib"]) * MIB * memory_scale,
            int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000,
        )
        for row in read_rows(folder / "openb_pod_list_default.csv")
    ]


def allocated_share(nodes: Sequence[NodeSpec], pods: Sequence[Resources], seed: int) -> float:
    rng = random.Random(seed)
    offered = rng.sample(pods, len(pods))
    capacity = sum(node.resources.gpus for node in nodes)
    demand = sum(pod.gpus for pod in offered)
    while demand < DEMAND * capacity:
        offered.append(rng.choice(pods))
        demand += offered[-1].gpus

    scheduler = Scheduler(Config())
    for node in nodes:
        scheduler.add_node(node, 0)
    scheduler.add_application("trace", "user", (), None, 0, 0)
    for id, pod in enumerate(offered):
        scheduler.submit(Request(id, "trace", pod), 1, 0, wait_if_infeasible=True)
        scheduler.schedule(0)
        scheduler.withdraw(id)
    scheduler.check()
    return sum(lease.resources.gpus for lease in scheduler.leases.values()) / capacity


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffles", type=int, default=10)
    parser.add_argument("--cpu-scale", type=float, default=1)
    parser.add_argument("--memory-scale", type=float, default=1)
    args = parser.parse_args()
    nodes, pods = read_nodes(args.folder), read_pods(args.folder, args.cpu_scale, args.memory_scale)
    shares = []
    for seed in range(args.shuffles):
        shares.append(allocated_share(nodes, pods, seed))
        print(f"shuffle {seed}: {shares[-1]:.2%}", flush=True)
    mean = statistics.fmean(shares)
    as_published = args.cpu_scale == args.memory_scale == 1
    print(f"GPUs allocated: {mean:.2%}" + (f" (target: {TARGET:.1%} or more)" if as_published else ""))
    return int(as_published and mean < TARGET)


if __name__ == "__main__":
    sys.exit(main())
