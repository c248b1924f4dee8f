"""The head as pure state: messages and the time in, messages out."""

from msgspec.structs import replace

from shoal.head.actors import Actors
from shoal.head.cluster import App, Cluster
from shoal.head.deadlocks import Deadlocks
from shoal.head.pools import Pools
from shoal.model import ids
from shoal.model.config import Config
from shoal.model.messages import FromProcess, Message
from shoal.model.messages.actors import ActorUnused
from shoal.model.messages.cluster import (
    Admit,
    CloseApp,
    Join,
    ListNodes,
    ListQueues,
    NodeInfo,
    ProcessGone,
    QueueInfo,
)
from shoal.model.messages.leases import Cause, Ending, LeaseEnded, LeaseStarted, StopLease
from shoal.model.resources import Resources
from shoal.scheduler import AskBack, Evict, GiveUp, Grant, Kind, Request, Warn
from shoal.wire.codec import Router, Sender, respond


class Head:
    def __init__(self, config: Config) -> None:
        self._cluster = cluster = Cluster(config)
        self._scheduler = cluster.scheduler
        self._pools = Pools(cluster)
        self._actors = Actors(cluster)
        self._deadlocks = Deadlocks(cluster, self._pools, self._actors)
        self._from_processes = Router(
            {ListNodes: self._on_list_nodes, ListQueues: self._on_list_queues},
            self._pools.handlers,
            self._actors.handlers,
            self._deadlocks.handlers,
        )
        self._from_agents = Router(
            {
                FromProcess: self._on_from_process,
                Admit: self._on_admit,
                ProcessGone: self._on_process_gone,
                LeaseStarted: self._on_lease_started,
                LeaseEnded: self._on_lease_ended,
                ActorUnused: lambda node, message: self._actors.on_unused(message.actor),
            }
        )

    def on_join(self, message: Join, now: float) -> None:
        self._scheduler.add_node(message.spec, now)
        self._cluster.nodes[message.node] = message.spec
        self._cluster.node_ids[message.spec.name] = message.node

    def on_payload(self, node: bytes, payload: bytes, now: float) -> None:
        self._cluster.now = now
        self._from_agents.notify(payload, node)

    def step(self, now: float) -> list[tuple[bytes, Message]]:
        """Schedule, and give all that is to be sent to agents. Call it after any batch of events, and at `deadline`."""
        cluster = self._cluster
        cluster.now = now
        for action in self._scheduler.schedule(now):
            match action:
                case Grant(lease):
                    self._owner(lease.request).on_grant(lease)
                case AskBack(lease, when_idle):
                    self._pools.on_ask_back(lease, when_idle)
                case Warn(lease, deadline):
                    self._owner(lease.request).on_warn(lease, deadline)
                case Evict(lease, reason, preempted):
                    cause, verb = (Cause.PREEMPTED, "preempted") if preempted else (Cause.KILLED, "stopped")
                    cluster.tell_agent(lease, StopLease(lease.id, Ending(cause, f"was {verb}: {reason.rstrip('.')}")))
                case GiveUp(request, reason):
                    self._owner(request).on_give_up(request, reason)
        self._deadlocks.tick()
        outbox, cluster.outbox = cluster.outbox, []
        return outbox

    def deadline(self) -> float | None:
        deadlines = self._scheduler.next_deadline(), self._deadlocks.deadline
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def _owner(self, request: Request) -> Pools | Actors:
        return self._pools if request.kind is Kind.TASK else self._actors

    def _on_from_process(self, node: bytes, message: FromProcess) -> None:
        if message.process[ids.APP] in self._cluster.apps:
            self._from_processes.serve(message.process, message.payload, self._cluster.tell)

    def _on_admit(self, node: bytes, message: Admit) -> None:
        respond(Sender(message.process, message.ticket), self._admit, message, self._cluster.tell)

    def _admit(self, sender: Sender, message: Admit) -> str:
        app, request = sender.process[ids.APP], message.request
        queue = self._scheduler.add_application(
            app.hex(), message.user, message.groups, request.queue, request.priority, self._cluster.now
        )
        self._cluster.apps[app] = App(sender.process, request.program)
        self._cluster.open_app(app, sender.process[ids.NODE])
        return queue

    def _on_process_gone(self, node: bytes, message: ProcessGone) -> None:
        self._pools.on_process_gone(message.process)
        self._actors.on_process_gone(message.process)
        id = message.process[ids.APP]
        app = self._cluster.apps.get(id)
        if app and app.driver == message.process:
            self._cluster.outbox += [(node, CloseApp(id)) for node in app.nodes]
            self._pools.on_app_closed(id)
            self._actors.on_app_closed(id)
            self._scheduler.remove_application(id.hex(), self._cluster.now)
            del self._cluster.apps[id]

    def _on_lease_started(self, node: bytes, message: LeaseStarted) -> None:
        lease = self._scheduler.leases[message.lease]
        self._owner(lease.request).on_started(lease, message)

    def _on_lease_ended(self, node: bytes, message: LeaseEnded) -> None:
        lease = self._scheduler.leases[message.lease]
        self._scheduler.release(lease.id, self._cluster.now)
        self._owner(lease.request).on_ended(lease, message)

    def _on_list_nodes(self, sender: Sender, message: ListNodes) -> list[NodeInfo]:
        app = sender.process[ids.APP].hex()
        available = {spec.name: self._scheduler.available(spec.name, app) for spec in self._cluster.nodes.values()}
        for lease in self._pools.leaving():
            available[lease.node] = _with(available[lease.node], lease.resources, self._scheduler.capacity(lease.node))
        return [NodeInfo(id, spec, available[spec.name]) for id, spec in self._cluster.nodes.items()]

    def _on_list_queues(self, sender: Sender, message: ListQueues) -> list[QueueInfo]:
        return [
            QueueInfo(use.name, use.leaf, use.used, use.guarantee, use.maximum, use.applications, use.waiting)
            for use in self._scheduler.usage(message.partition)
        ]


def _with(free: Resources, more: Resources, capacity: Resources) -> Resources:
    total = free + more
    return replace(total, cpus=min(total.cpus, capacity.cpus))  # `more` may have been sublet
