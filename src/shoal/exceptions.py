"""Shoal's errors, under their own names and under Ray's."""

from shoal.model.errors import (
    ActorAlreadyExistsError,
    ActorDiedError,
    ActorError,
    ActorUnavailableError,
    AdmissionError,
    ClusterError,
    ConfigError,
    DeadlockError,
    GetTimeoutError,
    InfeasibleError,
    NodeDiedError,
    ObjectLostError,
    ObjectStoreFullError,
    OutOfDiskError,
    OutOfMemoryError,
    OwnerDiedError,
    PreemptedError,
    RuntimeEnvSetupError,
    ShoalError,
    TaskCancelledError,
    TaskError,
    WorkerCrashedError,
)

RayError = ShoalError
RayTaskError = TaskError
RayActorError = ActorError
RaySystemError = LocalRayletDiedError = ClusterError
TaskUnschedulableError = ActorUnschedulableError = InfeasibleError
ObjectFetchTimedOutError = ObjectFreedError = ObjectReconstructionFailedError = ObjectLostError

__all__ = [
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorError",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "AdmissionError",
    "ClusterError",
    "ConfigError",
    "DeadlockError",
    "GetTimeoutError",
    "InfeasibleError",
    "LocalRayletDiedError",
    "NodeDiedError",
    "ObjectFetchTimedOutError",
    "ObjectFreedError",
    "ObjectLostError",
    "ObjectReconstructionFailedError",
    "ObjectStoreFullError",
    "OutOfDiskError",
    "OutOfMemoryError",
    "OwnerDiedError",
    "PreemptedError",
    "RayActorError",
    "RayError",
    "RaySystemError",
    "RayTaskError",
    "RuntimeEnvSetupError",
    "ShoalError",
    "TaskCancelledError",
    "TaskError",
    "TaskUnschedulableError",
    "WorkerCrashedError",
]
