"""Pools of nodes from Slurm, Kubernetes or Ray."""

from msgspec import Struct

from shoal.model.messages import Message


class Leaving(Message):
    """From a pool's agent to the head: its engine wants the machine back."""


class ListPools(Message):
    """The answer is a list of `PoolInfo`."""


class PoolNodeInfo(Struct):
    name: str
    state: str  # a `shoal.head.scaling.autoscaler_state.Phase`
    since: float
    handle: str  # what the engine calls it
    note: str  # in the engine's words
    ends: float | None  # when its wall time does


class PoolInfo(Struct):
    name: str
    provider: str
    node: dict[str, float]  # what each offers, under the names of `Resources.amounts`
    min: int
    max: int
    nodes: list[PoolNodeInfo]
    refusal: str  # the latest, until a node joins
    retry_at: float | None
