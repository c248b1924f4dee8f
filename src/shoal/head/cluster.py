"""What all parts of the head share: the scheduler, the nodes, the applications and the messages to send."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from shoal.model import ids
from shoal.model.config import Config
from shoal.model.errors import InfeasibleError
from shoal.model.messages import ForProcess, Message
from shoal.model.messages.cluster import OpenApp, Program
from shoal.model.messages.leases import ActorLaunch, Need, StartLease
from shoal.model.nodes import NodeSpec
from shoal.scheduler import Kind, Lease, Request, Scheduler
from shoal.wire.codec import encode


@dataclass
class App:
    driver: bytes
    program: Program
    nodes: set[bytes] = field(default_factory=set)  # those that have been sent `OpenApp`


class Cluster:
    def __init__(self, config: Config) -> None:
        self.scheduler = Scheduler(config)
        self.now = 0.0
        self.nodes: dict[bytes, NodeSpec] = {}
        self.node_ids: dict[str, bytes] = {}  # by name
        self.apps: dict[bytes, App] = {}
        self.outbox: list[tuple[bytes, Message]] = []  # for the agents of these nodes

    def tell(self, process: bytes, message: Message, ticket: int = 0) -> None:
        self.outbox.append((process[ids.NODE], ForProcess(process, encode(message, ticket))))

    def tell_agent(self, lease: Lease, message: Message) -> None:
        self.outbox.append((self.node_ids[lease.node], message))

    def open_app(self, app: bytes, node: bytes) -> None:
        if node not in self.apps[app].nodes:
            self.apps[app].nodes.add(node)
            self.outbox.append((node, OpenApp(app, self.apps[app].program)))

    def start(self, lease: Lease, need: Need, holder: bytes | None = None, actor: ActorLaunch | None = None) -> None:
        app = bytes.fromhex(lease.request.app)
        self.open_app(app, self.node_ids[lease.node])
        self.tell_agent(lease, StartLease(lease.id, app, need, lease.resources, lease.gpus, holder, actor))

    def submit(self, id: Hashable, app: bytes, need: Need, kind: Kind, title: str, count: int | None) -> None:
        """Ask for `count` leases, or with None book one. Raises `InfeasibleError`."""
        request = Request(
            id,
            app.hex(),
            need.resources,
            kind,
            priority=need.priority,
            depth=need.depth,
            preemptible=need.preemptible,
            restartable=need.restartable,
            max_wait=need.max_wait,
            placement=need.placement,
        )
        try:
            if count is None:
                self.scheduler.book(request, self.now)
            else:
                self.scheduler.submit(request, count, self.now, self.apps[app].program.wait_if_infeasible)
        except InfeasibleError as error:
            raise InfeasibleError(f"{title} cannot be placed. {error}") from None
