"""Replays a workload through the real scheduler, in simulated time."""

from shoal.simulator.inputs import read_jobs, read_nodes
from shoal.simulator.replay import replay
from shoal.simulator.report import QueueReport, Report, summarize, write_schedule
from shoal.simulator.types import Attempt, Job, Outcome, Result

__all__ = [
    "Attempt",
    "Job",
    "Outcome",
    "QueueReport",
    "Report",
    "Result",
    "read_jobs",
    "read_nodes",
    "replay",
    "summarize",
    "write_schedule",
]
