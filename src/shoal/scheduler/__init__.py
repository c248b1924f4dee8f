"""The capacity scheduler, as pure state: events and the time in, actions out."""

from shoal.scheduler.scheduler import Scheduler
from shoal.scheduler.types import Action, AskBack, Evict, GiveUp, Grant, Kind, Lease, QueueUsage, Request, Warn

__all__ = [
    "Action",
    "AskBack",
    "Evict",
    "GiveUp",
    "Grant",
    "Kind",
    "Lease",
    "QueueUsage",
    "Request",
    "Scheduler",
    "Warn",
]
