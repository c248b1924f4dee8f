"""Shoal's errors, under their own names and under Ray's."""

from shoal.model.errors import (
    AccessError,
    ActorDiedError,
    ActorError,
    ActorUnavailableError,
    AdmissionError,
    ClusterError,
    ConfigError,
    DeadlockError,
    GetTimeoutError,
    InfeasibleError,
    NameTakenError,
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
    UnknownDeviceError,
    WorkerCrashedError,
)

ActorAlreadyExistsError = NameTakenError
RayError = ShoalError
RayTaskError = TaskError
RayActorError = ActorPlacementGroupRemoved = ActorError
RaySystemError = LocalRayletDiedError = ClusterError
TaskUnschedulableError = ActorUnschedulableError = TaskPlacementGroupRemoved = InfeasibleError
ObjectFetchTimedOutError = ObjectFreedError = ObjectReconstructionFailedError = ObjectLostError

__all__ = [
    "AccessError",
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorError",
    "ActorPlacementGroupRemoved",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "AdmissionError",
    "ClusterError",
    "ConfigError",
    "DeadlockError",
    "GetTimeoutError",
    "InfeasibleError",
    "LocalRayletDiedError",
    "NameTakenError",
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
    "TaskPlacementGroupRemoved",
    "TaskUnschedulableError",
    "UnknownDeviceError",
    "WorkerCrashedError",
]
