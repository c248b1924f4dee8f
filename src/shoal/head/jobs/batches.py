"""How many of an array's elements go to a node at once, to take turns in one lease.

A round trip to the head costs more than a brief command does. To the scheduler a batch is one job that lasts a little
longer: its node starts none of it after `BATCH_TIME`, and hands back the rest. So no decision waits longer than that,
and no element waits longer behind one that proves slow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from shoal.model.messages.attempts import BATCH_TIME

if TYPE_CHECKING:
    from shoal.head.jobs.records import Job
    from shoal.model.config import Config

_BRIEF = 0.01  # seconds, with the round trip. Longer elements have little to gain
_EVIDENCE = 8  # brief elements in a row, for each follower
# A node that is lost may have run any of its followers, so all of them are lost with it.
_MOST = 31  # in one batch
_MOST_IN_JOB = 1000
_LEAST_TIME_LIMIT = 100 * BATCH_TIME  # a limit counts from the start of the lease


class Pace:
    """How brief the latest elements of one job have been."""

    def __init__(self) -> None:
        self.followers = 0  # that a batch should have
        self._streak = 0

    def note(self, seconds: float, elements: int) -> None:
        """A lease has ended, in which so many ran."""
        each = max(seconds / elements, BATCH_TIME / 2 / _MOST)
        self._streak = self._streak + elements if each < _BRIEF else 0
        self.followers = min(self._streak // _EVIDENCE, round(BATCH_TIME / 2 / each))


def followers(job: Job, config: Config) -> int:
    """For a lease that has just been granted. Only what no room was found for is shared out, and evenly."""
    options = job.options
    if options.resources.gpus or options.placement.gpu_memory or options.nodes > 1 or options.rendezvous:
        return 0
    if (job.time_limit(config) or _LEAST_TIME_LIMIT) < _LEAST_TIME_LIMIT:
        return 0
    return min(job.pace.followers, job.unplaced // job.leases, _MOST_IN_JOB - len(job.followers))
