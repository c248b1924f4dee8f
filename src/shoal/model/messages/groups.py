"""Placement groups."""

from typing import Literal

from msgspec import Struct

from shoal.model.messages import Message
from shoal.model.placement import Strategy
from shoal.model.resources import Resources


class CreateGroup(Message):
    """The sender is then told `GroupSettled`, as if it had sent `WatchGroup`."""

    group: bytes
    bundles: list[Resources]
    strategy: Strategy
    name: str
    namespace: str
    detached: bool


class RemoveGroup(Message):
    group: bytes


class WatchGroup(Message):
    """Send `GroupSettled` once, when the group has all its bundles or never will."""

    group: bytes


class GroupSettled(Message):
    group: bytes
    failure: str  # empty if it is ready


class ListGroups(Message):
    """The answer is a `GroupInfo` for each of the user's groups that matches."""

    group: bytes | None = None
    name: str | None = None
    namespace: str = ""


class GroupInfo(Struct):
    id: bytes
    name: str
    bundles: list[Resources]
    strategy: Strategy
    state: Literal["PENDING", "CREATED", "RESCHEDULING"]
    nodes: dict[int, bytes]  # by bundle
