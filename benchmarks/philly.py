"""Is sharing better than owning? Four Philly job lists as four queues, against four fixed clusters.

    python -m benchmarks.philly FOLDER

FOLDER holds philly_muri_trace1.csv to philly_muri_trace4.csv, from `simulator/trace-data/` of Rivendile/Muri.
Each fixed cluster has the fewest 8-GPU nodes that keep its offered load at or under 80% and hold its largest job.
The shared cluster has all of those nodes, and each queue is guaranteed what it would have owned. Both run the same
scheduler with its default policy. A preempted job loses all of its work, and its waits add up.
The target is a lower mean wait for every queue; the exit status is 1 if it is missed.
"""

import argparse
import csv
import math
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from shoal.cli.output import print_table, progress
from shoal.model.config import Config, from_dict
from shoal.model.nodes import Gpu, NodeSpec
from shoal.model.resources import UNIT, Resources
from shoal.simulator import Job, Outcome, Result, replay, summarize

GPUS_PER_NODE = 8
LOAD = 0.8


def read_list(path: Path, queue: str) -> list[Job]:
    def job(row: dict[str, str]) -> Job:
        nodes, rest = divmod(int(row["num_gpu"]), GPUS_PER_NODE)
        bundles = tuple(Resources.of(gpus=gpus) for gpus in [GPUS_PER_NODE] * nodes + [rest] if gpus)
        return Job(row["job_id"], int(row["submit_time"]) / 1000, int(row["duration"]) / 1000, bundles, queue=queue)

    with path.open(newline="") as file:
        return [job(row) for row in csv.DictReader(file)]


def nodes_needed(jobs: Sequence[Job]) -> int:
    gpu_seconds = sum(job.duration * bundle.gpus / UNIT for job in jobs for bundle in job.bundles)
    offered = gpu_seconds / (max(job.submit for job in jobs) - min(job.submit for job in jobs))
    return max(math.ceil(offered / LOAD / GPUS_PER_NODE), *(len(job.bundles) for job in jobs))


def cluster(size: int) -> list[NodeSpec]:
    cards = tuple(Gpu(index, str(index)) for index in range(GPUS_PER_NODE))
    return [NodeSpec(f"node-{index:03}", Resources.of(gpus=GPUS_PER_NODE), cards) for index in range(size)]


def run(label: str, size: int, jobs: Sequence[Job], config: Config) -> list[Result]:
    with progress(label, len(jobs)) as advance:
        results = replay(cluster(size), jobs, config, lambda result: advance())
    for result in results:
        if (last := result.attempts[-1]).outcome is not Outcome.COMPLETED:
            sys.exit(f"{label}: job {result.job.name} did not complete ({last.outcome}): {last.reason}")
    return results


def mean_delay(results: Sequence[Result]) -> float:
    """From submission to the end, less the job's own length: its waits and the runs that it lost."""
    return statistics.fmean(r.attempts[-1].end - r.job.submit - r.job.duration for r in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path, help="draw the shared cluster here")
    args = parser.parse_args()
    try:
        lists = {f"list{n}": read_list(args.folder / f"philly_muri_trace{n}.csv", f"list{n}") for n in range(1, 5)}
    except OSError as error:
        parser.error(str(error))

    began = time.process_time()
    sizes = {name: nodes_needed(jobs) for name, jobs in lists.items()}
    config = from_dict({"queue": [{"name": n, "guarantee": {"gpus": s * GPUS_PER_NODE}} for n, s in sizes.items()]})
    shared = run("shared", sum(sizes.values()), [job for jobs in lists.values() for job in jobs], config)
    report = summarize(shared, cluster(sum(sizes.values())), config)

    rows, missed = [], []
    for queue in report.queues:
        alone = run(queue.name, sizes[queue.name], [replace(job, queue=None) for job in lists[queue.name]], Config())
        together = [result for result in shared if result.queue == queue.name]
        before, after = (statistics.fmean(result.wait for result in results) for results in (alone, together))
        if after >= before:
            missed.append(queue.name)
        lost, used = queue.lost_hours["gpus"], queue.used_hours["gpus"]
        rows.append(
            [
                queue.name,
                f"{queue.jobs:,}",
                f"{queue.guarantee['gpus']:g}",
                *(f"{seconds / 3600:.2f}" for seconds in (before, after, mean_delay(together))),
                f"{queue.preemptions:,}",
                f"{lost:,.0f} ({lost / (used - lost):.1%})",
            ]
        )
    headings = ["Queue", "Jobs", "GPUs", "Mean wait, h\nfixed", "Mean wait, h\nshared", "With lost\nruns, h"]
    print_table([*headings, "Times\npreempted", "Work lost, GPU-hours\n(of useful work)"], rows)
    print(f"\nFive replays took {time.process_time() - began:.0f} s of CPU.")
    if args.plot:
        from shoal.simulator.plot import draw

        draw(shared, report, args.plot)
    if missed:
        sys.exit(f"Missed: sharing does not lower the mean wait of {', '.join(missed)}.")
    print("Met: sharing lowers the mean wait of every queue.")


if __name__ == "__main__":
    main()
