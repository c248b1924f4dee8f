"""What goes into a replay and what comes out. Times are seconds on the workload's own clock."""

from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

from shoal.model.placement import ANYWHERE, Placement, Strategy
from shoal.model.resources import Resources
from shoal.scheduler import Lease

MAX_FILE_BYTES = 256 * 2**20
MAX_JOBS = 2_000_000
MAX_NODES = 100_000  # in a cluster, and in one job

# Told of each assumption that a reader makes about a file.
Note = Callable[[str], None]


class Job(Struct, frozen=True):
    name: str
    submit: float
    duration: float
    bundles: tuple[Resources, ...]  # more than one make a gang
    strategy: Strategy = Strategy.STRICT_SPREAD
    queue: str | None = None
    user: str = ""  # if empty, someone who may use the queue
    groups: tuple[str, ...] | None = None  # if None, whichever the queue asks for
    priority: int = 0
    time_limit: float | None = None
    max_wait: float | None = None
    placement: Placement = ANYWHERE


class Outcome(StrEnum):
    COMPLETED = "completed"
    PREEMPTED = "preempted"  # the job was queued again, to start from the beginning
    TIME_LIMIT = "time_limit"
    GAVE_UP = "gave_up"  # it waited for `max_wait`
    REFUSED = "refused"  # by its queue, or because nothing could ever hold it
    STUCK = "stuck"  # it was still waiting when nothing more could happen


class Attempt(Struct, frozen=True):
    """One stay in the queue, and the run that followed if there was one."""

    queued: float
    start: float | None
    end: float
    outcome: Outcome
    leases: tuple[Lease, ...] = ()
    reason: str = ""

    @property
    def wait(self) -> float:
        return (self.end if self.start is None else self.start) - self.queued


class Result(Struct):
    """What became of one job."""

    job: Job
    queue: str | None = None  # the full name; None if the job has no queue that it could be counted under
    attempts: list[Attempt] = []

    @property
    def started(self) -> bool:
        return self.attempts[0].start is not None

    @property
    def wait(self) -> float:
        """All of its time in the queue, also after preemptions."""
        return sum(attempt.wait for attempt in self.attempts)
