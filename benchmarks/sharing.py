"""How quickly a queue gets its guarantee back from a flood of tasks, and whether anything is lost.

    python -m benchmarks.sharing

One program floods 20 declared CPUs with tasks that sleep 20 ms. Once it holds them all, a second joins in another queue
and floods too. Times count from the second program's call of `init`, so they include joining and starting its workers.
Shares are what the head reports, sampled from 1 s to 2 s. Each task logs its own run, and both floods run to their end.

Each round starts a fresh cluster with other guarantees, and the worst round decides. The exit status is 1 if a target
is missed.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import shoal

CPUS = 20
TASK_S = 0.02
GUARANTEES = (50, 75, 25, 90, 60)  # the second queue's, in percent, round by round
SETTLED_S, WATCHED_S = 1.0, 2.0
FLOOD_S = 4.0  # each flood is this long at its guarantee, so that both outlast the watch
TARGET_FIRST_RESULT_S = 0.25
TARGET_POINTS = 5


class Round(NamedTuple):
    first_result: float  # seconds
    settled: float  # seconds until the shares were last off by more than the target
    points: float  # the furthest that either share was from its guarantee
    tasks: int
    wrong: int  # tasks that did not run exactly once


@shoal.remote
def nap(log: str, name: str) -> None:
    with open(log, "a") as file:
        file.write(f"{name}\n")
    time.sleep(TASK_S)


def program(queue: str, tasks: int, log: str, pipe: Connection) -> None:
    """Wait for an address, and flood. Reports when it arrived and when its first result came."""
    init = shoal.init
    pipe.send("ready")
    address = pipe.recv()
    pipe.send(time.monotonic())
    init(address, queue=queue)
    refs = [nap.remote(log, f"{queue}-{number}") for number in range(tasks)]
    shoal.get(shoal.wait(refs)[0])
    pipe.send(time.monotonic())
    shoal.get(refs)
    shoal.shutdown()


def shares() -> dict[str, float]:
    return {queue.name: 100 * queue.used.get("CPU", 0) / CPUS for queue in shoal.queues()}


def measure(guarantee: int, folder: Path) -> Round:
    guarantees = {"first": 100 - guarantee, "second": guarantee}
    config, log = folder / "queues.toml", folder / "runs"
    config.write_text("".join(f'[[queue]]\nname = "{n}"\nguarantee = "{g}%"\n' for n, g in guarantees.items()))
    counts = {queue: round(FLOOD_S / TASK_S * CPUS * percent / 100) for queue, percent in guarantees.items()}
    counts["first"] += round(CPUS / TASK_S)  # for the time in which it is alone

    spawn, pipes, programs = multiprocessing.get_context("spawn"), {}, []
    for queue, count in counts.items():
        pipes[queue], theirs = spawn.Pipe()
        programs.append(spawn.Process(target=program, args=(queue, count, str(log), theirs), daemon=True))
        programs[-1].start()
        theirs.close()
        pipes[queue].recv()

    with shoal.init(num_cpus=CPUS, config=config, queue="first") as context:
        pipes["first"].send(context.address)
        while shares()["first"] < 100 or not log.exists() or len(log.read_text().split()) < 10 * CPUS:
            if not programs[0].is_alive():
                sys.exit(f"The first program ended before it held all {CPUS} CPUs.")
            time.sleep(0.01)
        pipes["second"].send(context.address)
        arrival, errors = pipes["second"].recv(), {}
        while (elapsed := time.monotonic() - arrival) < WATCHED_S:
            errors[elapsed] = max(abs(share - guarantees[queue]) for queue, share in shares().items())
            time.sleep(0.01)
        first_result = pipes["second"].recv() - arrival
        for process in programs:
            process.join()
            if process.exitcode:
                sys.exit("A program failed. Its error is printed above.")

    runs = Counter(log.read_text().split())
    return Round(
        first_result,
        max((elapsed for elapsed, error in errors.items() if error > TARGET_POINTS), default=0),
        max(error for elapsed, error in errors.items() if elapsed >= SETTLED_S),
        sum(counts.values()),
        sum(runs[f"{queue}-{number}"] != 1 for queue, count in counts.items() for number in range(count)),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=len(GUARANTEES))
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")

    rounds = []
    for index in range(args.rounds):
        guarantee = GUARANTEES[index % len(GUARANTEES)]
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(result := measure(guarantee, Path(folder)))
        print(
            f"Guaranteed {guarantee}%: first result in {result.first_result * 1000:3.0f} ms, "
            f"shares settled in {result.settled * 1000:3.0f} ms and then off by {result.points:g} points, "
            f"{result.wrong} of {result.tasks:,} tasks not run exactly once",
            flush=True,
        )

    firsts = [result.first_result for result in rounds]
    points, wrong = max(result.points for result in rounds), sum(result.wrong for result in rounds)
    verdicts = {
        f"First result: {max(firsts) * 1000:.0f} ms at worst, median {statistics.median(firsts) * 1000:.0f} ms "
        f"(target: within {TARGET_FIRST_RESULT_S * 1000:.0f} ms)": max(firsts) <= TARGET_FIRST_RESULT_S,
        f"Shares after {SETTLED_S:g} s: off by {points:g} points at worst (target: within {TARGET_POINTS})": (
            points <= TARGET_POINTS
        ),
        f"Tasks run twice or never: {wrong} of {sum(result.tasks for result in rounds):,} (target: none)": not wrong,
    }
    for line, met in verdicts.items():
        print(f"{'met' if met else 'MISSED':<7}{line}")
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
