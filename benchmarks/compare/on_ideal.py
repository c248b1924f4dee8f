"""What two workloads would measure if the system cost nothing."""

import heapq
from contextlib import nullcontext

from benchmarks.compare import measure
from benchmarks.compare.measure import ARRAY_BYTES, CORES, Effort

session = nullcontext


def large_put(_: object, effort: Effort) -> float:
    """A plain copy into memory that has been written before."""
    destination = memoryview(bytearray(ARRAY_BYTES))
    return measure.array_rate(effort, lambda array: destination.__setitem__(slice(None), array))


def mixed(_: object, effort: Effort) -> float:
    """The time taken if each free worker took the next task instantly."""
    free_at = [0.0] * CORES
    for length in measure.mixed_lengths():
        heapq.heapreplace(free_at, free_at[0] + length)
    return max(free_at)
