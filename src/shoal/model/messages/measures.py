"""What the head has measured over time, for charts and metrics."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct

from shoal.model.messages import Message


class GetTrends(Message):
    """The answer is a list of `Trend`, for the leaf queues."""

    span: Literal["hour", "day", "week"] = "hour"


class Level(Struct, frozen=True, array_like=True, gc=False):
    used: float
    opportunistic: float
    guarantee: float
    maximum: float


class Trend(Struct):
    queue: str
    partition: str
    # A Unix time, the GPUs and the CPUs. Each holds until the next, and the first may precede the span.
    points: list[tuple[float, Level, Level]]


class GetMeasures(Message):
    """The answer is `Measures`."""


class Histogram(Struct):
    bounds: tuple[float, ...]
    counts: list[int]  # of values up to each bound and above the one before, and lastly of those above all
    total: float = 0.0

    @classmethod
    def up_to(cls, *bounds: float) -> "Histogram":
        return cls(bounds, [0] * (len(bounds) + 1))

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Measures(Struct):
    """Since the head started. Keys are a leaf queue, and then "job", "actor" or "task"."""

    waits: dict[str, dict[str, Histogram]]  # seconds from asking for a lease to its grant
    preemptions: dict[str, dict[str, int]]
    passes: Histogram  # seconds that each step of the head took
