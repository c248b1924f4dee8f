"""What some workloads would measure if the system cost nothing."""

import heapq
import pickle
from contextlib import nullcontext

from benchmarks.compare import measure
from benchmarks.compare.interfaces import work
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


def executor_objects(_: object, effort: Effort) -> float:
    """The caller's own pickling of each argument and unpickling of each result, which one thread must do."""
    dates = work.dates()
    return measure.rate(effort, lambda: len(pickle.loads(pickle.dumps(dates, 5))), gives=len(dates))


def tensor_large(_: object, effort: Effort) -> float:
    """The task's work and its caller's, with one plain copy each way."""
    import torch

    torch.set_num_threads(1)
    size = effort.scale * work.LARGE_BYTES // 8
    tensor, there, back = (torch.ones(size, dtype=torch.float64) for _ in range(3))

    def run() -> int:
        return work.total(back.copy_(work.doubled(there.copy_(tensor))))

    return measure.rate(effort, run, effort.scale, gives=2 * size)
