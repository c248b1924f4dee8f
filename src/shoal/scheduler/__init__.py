"""The capacity scheduler, as pure state: events and the time in, actions out."""

from shoal.scheduler.scheduler import Scheduler
from shoal.scheduler.types import (
    Action,
    AskBack,
    Changed,
    Evict,
    GiveUp,
    Grant,
    Kind,
    Lease,
    Queued,
    QueueUsage,
    Request,
    Warn,
)

__all__ = [
    "Action",
    "AskBack",
    "Changed",
    "Evict",
    "GiveUp",
    "Grant",
    "Kind",
    "Lease",
    "QueueUsage",
    "Queued",
    "Request",
    "Scheduler",
    "Warn",
]
