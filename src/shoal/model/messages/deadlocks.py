"""How the head learns what blocked tasks are waiting for, and says that a wait will not end."""

from typing import Literal

from msgspec import Struct

from shoal.model.messages import Message
from shoal.model.messages.leases import Need


class Blocker(Struct, frozen=True, array_like=True):
    """Something that must move before a value can be ready."""

    kind: Literal["request", "lease", "actor", "group", "object"]
    id: bytes = b""  # of the actor, group or object, or of the process that has the request
    lease: int = 0
    need: Need | None = None


class Wait(Struct, frozen=True):
    serial: int  # 0 for an idle program, which is taken to wait for all that it has asked for
    title: str
    slack: int  # how many of the values it can do without
    groups: list[tuple[list[Blocker], int]]  # each with the number of values that it holds up


class Explain(Message):
    round: int
    objects: list[bytes]
    patience: float | None = None  # for a job's program: after how many idle seconds it counts as waiting


class Explanation(Message):
    round: int
    wait: Wait | None  # of the running task or the program, if it is blocked with no timeout
    objects: list[tuple[bytes, list[Blocker]]]


class Deadlocked(Message):
    serial: int
    text: str


class Stalled(Message):
    """Again and again, to a process whose rebuilding has no room, and none that would come free by itself."""

    need: Need
    text: str
    patience: float  # for which a reader should still wait
