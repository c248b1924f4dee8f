"""The sizes of the workloads and the ways of measuring them, which are the same for every system."""

import os
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CORES = len(os.sched_getaffinity(0))
BATCH = range(1000)
ACTORS = 20
CALLERS = 4  # callers, and actors that they call; also the parents of nested tasks
ARRAY_BYTES = 100_000_000
TRANSFER_BYTES = 1_000_000_000
GROWTH = 10


class Effort(NamedTuple):
    seconds: float  # for which a rate is timed
    tasks: int  # for the workloads that measure memory by the task
    warm_up: float = 0  # seconds, after one call that is not timed either
    scale: int = 1  # multiplies the size of each workload that has one
    grow: bool = False  # whether each workload gives the figures of `growth`, and not one

    @property
    def batch(self) -> range:
        return range(len(BATCH) * self.scale)

    @property
    def share(self) -> range:
        """One caller's part of a batch."""
        return range(len(self.batch) // CALLERS)


def expect(results: object, expected: object) -> None:
    if results != expected:
        raise AssertionError(f"Expected {expected!r:.80}, but the workload gave {results!r:.80}.")


def elapsed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rate(effort: Effort, work: Callable[[], object], units: float = 1, gives: object = None) -> float:
    """Units a second, where one call of `work` does `units`. While it warms up, its result must equal `gives`."""
    expect(work(), gives)
    warm = time.perf_counter() + effort.warm_up
    while time.perf_counter() < warm:
        expect(work(), gives)

    calls, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < effort.seconds:
        work()
        calls += 1
    return calls * units / spent


def batch_rate(effort: Effort, work: Callable[[range], Iterable[int]]) -> float:
    """The rate of work that echoes every number of a batch."""
    batch = effort.batch
    return rate(effort, lambda: sum(work(batch)), len(batch), gives=sum(batch))


def array_rate(effort: Effort, store: Callable[[Any], object]) -> float:
    """The gigabytes a second at which `store` takes a large array, in the steady state.

    A store that frees lazily goes on touching fresh pages, at a tenth of the speed, for some time after it starts.
    The median call leaves those out.
    """
    import numpy as np  # here, to keep it out of the other workloads' memory

    array = np.ones(ARRAY_BYTES, np.uint8)
    times = [elapsed(lambda: store(array)) for _ in range(40 + round(80 * effort.seconds))]
    return ARRAY_BYTES / 1e9 / statistics.median(times[len(times) // 3 :])


def arrival(fetch: Callable[[], Any], size: int) -> float:
    """The seconds until `fetch` gives the bytes of `tasks.pattern(size)`. A sample of them is checked afterwards."""
    import numpy as np

    fetched = []
    seconds = elapsed(lambda: fetched.append(fetch()))
    step = 1009  # a prime, so that the samples do not line up with anybody's chunks
    expect(np.frombuffer(fetched[0], np.int64)[::step].tolist(), list(range(0, size // 8, step)))
    return seconds


def fresh_transfer_rate(transfer: Callable[[int], float]) -> float:
    """The gigabytes a second of the first large transfer: the receiver has never touched the pages that it fills.

    `transfer` gives the seconds that it took for so many bytes. A small one opens the connections first.
    """
    transfer(TRANSFER_BYTES // 1000)
    return TRANSFER_BYTES / 1e9 / transfer(TRANSFER_BYTES)


def reused_transfer_rate(effort: Effort, transfer: Callable[[int], float]) -> float:
    """The same for the median of later transfers, each of which can fill the pages that the last one left."""
    times = [transfer(TRANSFER_BYTES) for _ in range(2 + round(effort.seconds))]
    return TRANSFER_BYTES / 1e9 / statistics.median(times[1:])


def mixed_lengths() -> list[float]:
    """Task lengths from 0.1 ms to 2 s, in a fixed, shuffled order: about four seconds for each core."""
    counts = {0.0001: 1000, 0.001: 250, 0.01: 50, 0.1: 5, 0.5: 1, 2.0: 1}
    lengths = [length for length, count in counts.items() for _ in range(count * CORES)]
    random.Random(0).shuffle(lengths)
    return lengths


def seconds_to_result(program: str) -> float:
    """Time a program that sets `result` to 1, from its first import, in a new interpreter."""
    timed = (
        f"import time\nstart = time.perf_counter()\n{program}\n"
        "assert result == 1\nprint('seconds:', time.perf_counter() - start, flush=True)"
    )
    output = subprocess.run([sys.executable, "-c", timed], stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(output.partition("seconds:")[2].split()[0])


def settled_memory() -> int:
    """The PSS of this trial and all that it started, in bytes, once they have had a second to settle.

    The runner adopts orphans and runs one trial at a time, so those are exactly its descendants.
    """
    time.sleep(1)
    total = 0
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def memory_added(make: Callable[[], object]) -> int:
    """The bytes that `make` adds, while what it returns is held."""
    before = settled_memory()
    _held = make()
    return settled_memory() - before


def growth_per_task(effort: Effort, run_batch: Callable[[], object]) -> float:
    """The bytes that each task leaves behind, once earlier ones have filled the caches."""

    def run(tasks: int) -> None:
        for _ in range(tasks // len(BATCH)):
            run_batch()

    run(max(effort.tasks // 10, 5 * len(BATCH)))
    return memory_added(lambda: run(effort.tasks)) / effort.tasks


def _memory_in_use() -> int:
    """By the whole machine, which counts shared pages once, and unlike PSS is quick enough to ask for often."""
    return 1024 * sum(map(int, re.findall(rb"(?m)^(?:AnonPages|Shmem): +(\d+)", Path("/proc/meminfo").read_bytes())))


def growth(effort: Effort, workload: Callable[[Effort], float]) -> list[float]:
    """A workload's rate and the most bytes that it has added, and then the same at `GROWTH` times its size."""
    samples, over = [_memory_in_use()], threading.Event()

    def sample() -> None:
        while not over.wait(0.02):
            samples.append(_memory_in_use())

    threading.Thread(target=sample, daemon=True).start()
    figures = []
    for scale in 1, GROWTH:
        figures += [workload(effort._replace(scale=scale)), max(*samples, _memory_in_use()) - samples[0]]
    over.set()
    return figures
