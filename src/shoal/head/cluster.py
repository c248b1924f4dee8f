"""What all parts of the head share: the schedulers, the nodes, the applications and the messages to send."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec.structs import replace

from shoal.head.rooms import Rooms
from shoal.model import ids
from shoal.model.config import Config
from shoal.model.errors import InfeasibleError
from shoal.model.messages import ForProcess, Message
from shoal.model.messages.cluster import Credentials, Endpoint, Introduce, OpenApp, Program
from shoal.model.messages.leases import ActorLaunch, Ending, LeaseEnded, LeaseStarted, Need, StartLease
from shoal.model.nodes import NodeSpec
from shoal.model.placement import Placement
from shoal.scheduler import Kind, Lease, Request, Scheduler
from shoal.wire.codec import encode


@dataclass
class Member:
    """One life of an agent."""

    id: bytes
    name: str
    spec: NodeSpec | None  # None for a gateway
    accounts: tuple[str, ...] | None
    endpoint: Endpoint | None
    serial: int  # of its certificate
    users: set[bytes] = field(default_factory=set)  # those that it has introduced
    processes: set[bytes] = field(default_factory=set)  # those that the head has heard from
    draining: bool = False
    unavailable: dict[int, str] = field(default_factory=dict)  # why, by card


@dataclass
class App:
    user: str
    groups: list[str]
    queue: str
    priority: int
    program: Program
    driver: bytes | None  # the process that it ends with; None if it is a detached actor or group
    audience: bytes  # the process that prints its output
    nodes: set[bytes] = field(default_factory=set)  # those that have been sent `OpenApp`
    heir: bytes | None = None  # if it is a detached actor, its worker, which inherits calls as a program does


class Owner(Protocol):
    """A part of the head that asks for leases. The id of each of its requests is of a type of its own."""

    def on_grant(self, lease: Lease) -> None: ...
    def on_warn(self, lease: Lease, deadline: float) -> None: ...
    def on_evict(self, lease: Lease, ending: Ending) -> None: ...
    def on_give_up(self, request: Request, reason: str) -> None: ...
    def on_started(self, lease: Lease, message: LeaseStarted) -> None: ...
    def on_ended(self, lease: Lease, message: LeaseEnded) -> None:
        """The lease has been released. If its node was lost, the head has made up the message."""

    def on_process_gone(self, process: bytes) -> None: ...
    def on_app_closed(self, app: bytes) -> None: ...


class Cluster:
    def __init__(self, config: Config, credentials: Callable[[bytes, int], Credentials | None]) -> None:
        self.scheduler = Scheduler(config)
        self.rooms = Rooms(self.scheduler)
        self.credentials = credentials  # of the user with this tag, for the node with this certificate
        self.now = 0.0
        self.members: dict[bytes, Member] = {}  # those that are connected
        self.nodes: dict[str, Member] = {}  # by name: the last life of each that runs work, until it is removed
        self.users: dict[bytes, Introduce] = {}  # by tag
        self.apps: dict[bytes, App] = {}
        self.owners: dict[type, Any] = {}
        self.outbox: list[tuple[bytes, Message]] = []  # for the agents of these nodes

    def owner(self, request: Request) -> Owner:
        return self.owners[type(request.id)]  # type: ignore[no-any-return]

    def tell(self, process: bytes, message: Message, ticket: int = 0) -> None:
        self.outbox.append((process[ids.NODE], ForProcess(process, encode(message, ticket))))

    def tell_agent(self, lease: Lease, message: Message) -> None:
        if node := self.nodes.get(lease.node):
            self.outbox.append((node.id, message))

    def open_app(self, id: bytes, node: bytes) -> None:
        app = self.apps[id]
        if node not in app.nodes:
            app.nodes.add(node)
            credentials = self.credentials(ids.user_of_app(id), self.members[node].serial)
            self.outbox.append((node, OpenApp(id, app.user, app.program, credentials, app.driver, app.audience)))

    def start(self, lease: Lease, need: Need, holder: bytes | None = None, actor: ActorLaunch | None = None) -> None:
        app = bytes.fromhex(lease.request.app)
        self.open_app(app, self.nodes[lease.node].id)
        heir = self.apps[app].heir
        self.tell_agent(lease, StartLease(lease.id, app, need, lease.resources, lease.gpus, holder, actor, heir=heir))

    def submit(self, id: Hashable, asker: bytes, need: Need, kind: Kind, title: str, count: int | None) -> None:
        """Ask for `count` leases, or with None book one, in the application of `asker`. Raises `InfeasibleError`."""
        request = Request(
            id,
            asker[ids.APP].hex(),
            need.resources,
            kind,
            priority=need.priority,
            depth=need.depth,
            preemptible=need.preemptible,
            restartable=need.restartable,
            max_wait=need.max_wait,
            placement=self._placement(need, title, asker if kind is Kind.TASK else None),
            name=title,
            opportunistic=need.opportunistic and not need.group,
        )
        patient = self.apps[asker[ids.APP]].program.wait_if_infeasible
        if need.group and need.group.id[ids.USER] != asker[ids.USER]:
            raise InfeasibleError(f"{title} cannot use another user's placement group.")
        self.rooms.submit(request, need.group, count, self.now, patient)

    def _placement(self, need: Need, title: str, caller: bytes | None) -> Placement:
        """With its node, which processes know only by id, by name."""
        placement, affinity = need.placement, need.affinity
        if need.group:
            return placement
        member = self.members.get(affinity.node if affinity else caller[ids.NODE] if caller else b"")
        if affinity and affinity.rule != "near":
            if member and member.spec:
                return replace(placement, nodes=(member.name,), strict=affinity.rule == "hard")
            if affinity.rule == "hard":
                raise InfeasibleError(f"{title} must run on node {affinity.node.hex()}, which is not in the cluster.")
        elif member and member.spec and len(self.nodes) > 1 and not (placement.nodes or placement.spread):
            return replace(placement, nodes=(member.name,), patient=False)
        return placement
