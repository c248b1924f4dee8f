"""Jobs as people submit them and read about them. Times are Unix times."""

from enum import StrEnum

from msgspec import Struct

from shoal.model.placement import ANYWHERE, Placement
from shoal.model.resources import Resources


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class JobOptions(Struct, frozen=True, kw_only=True):
    name: str
    resources: Resources  # on each node
    queue: str | None = None
    priority: int = 0
    placement: Placement = ANYWHERE
    nodes: int = 1
    time_limit: float | None = None
    opportunistic: bool = False
    preemptible: bool = True
    requeue: bool = True
    retries: int = 0
    array: tuple[tuple[int, int, int], ...] = ()  # the first, last and step of each range of indices
    at_once: int | None = None  # of an array's elements
    after: tuple[str, ...] = ()  # jobs that must have succeeded first
    foreground: bool = False
