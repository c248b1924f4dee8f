"""The head as pure state: messages and the time in, messages out.

An agent is believed about its own node, and about the users that its certificate lets it speak for, and nothing else.
"""

from collections.abc import Callable, Mapping
from typing import Any

from shoal.head.actors import Actors
from shoal.head.apps import Apps
from shoal.head.cluster import Cluster, Member
from shoal.head.deadlocks import Deadlocks
from shoal.head.devices import Devices
from shoal.head.frameworks import Wish
from shoal.head.groups import Groups
from shoal.head.lease_api import Applications
from shoal.head.members import Members
from shoal.head.pools import Pools
from shoal.model import ids
from shoal.model.config import Config
from shoal.model.messages import ForProcess, FromProcess, Message, Refusal
from shoal.model.messages.actors import ActorUnused
from shoal.model.messages.applications import CatchUp
from shoal.model.messages.cluster import AppClosed, Credentials, ListQueues, ProcessGone, QueueInfo
from shoal.model.messages.leases import Cause, Ending, LeaseEnded, LeaseStarted
from shoal.scheduler import Action, AskBack, Changed, Evict, GiveUp, Grant, Lease, Queued, Warn
from shoal.wire.codec import Router, Sender, respond


class Head:
    def __init__(
        self,
        config: Config,
        credentials: Callable[[bytes, int], Credentials | None] = lambda user, node: None,
        requests: Mapping[Any, Any] | None = None,
    ) -> None:
        """`requests` has handlers for what a person may ask without an application."""
        self.cluster = cluster = Cluster(config, credentials)
        self._apps = Apps(cluster)
        self._pools = Pools(cluster)
        self._actors = Actors(cluster, self._apps)
        self._groups = Groups(cluster, self._apps)
        self._applications = Applications(cluster, self._apps.close)
        self._deadlocks = Deadlocks(cluster, self._pools, self._actors)
        self.members = Members(cluster, self._apps, self._pools)
        self._devices = Devices(cluster, self.members)
        self._open_to_all = {
            ListQueues: self._on_list_queues,
            **self._apps.handlers,
            **self.members.handlers,
            **self._applications.handlers,
            **self._devices.handlers,
            **(requests or {}),
        }
        self._from_processes = Router(
            self._open_to_all,
            self._pools.handlers,
            self._actors.handlers,
            self._groups.handlers,
            self._deadlocks.handlers,
        )
        self._from_agents = Router(
            {
                FromProcess: self._on_from_process,
                ForProcess: self._on_for_process,
                ProcessGone: self._on_process_gone,
                LeaseStarted: self._on_lease_started,
                LeaseEnded: self._on_lease_ended,
                ActorUnused: self._on_actor_unused,
                CatchUp: lambda member, message: cluster.outbox.append((member.id, message)),
                AppClosed: lambda member, message: self._apps.on_closed(member.id, message),
            },
            self.members.agent_handlers,
            self._devices.agent_handlers,
        )

    def on_join(self, member: Member, now: float) -> None:
        self.cluster.now = now
        self.members.join(member)
        self._devices.on_join(member)
        self._groups.on_nodes_changed()

    def on_lost(self, member: Member, now: float) -> None:
        self.cluster.now = now
        self.members.lose(member)
        self._pools.on_node_lost(member.id)
        self._actors.on_node_lost(member.id)
        self._applications.keys.forget(member.id)

    def on_payload(self, node: bytes, payload: bytes, now: float) -> None:
        self.cluster.now = now
        self._from_agents.notify(payload, self.cluster.members[node])

    def step(self, now: float) -> list[tuple[bytes, Message]]:
        """Schedule, and give all that is to be sent to agents. Call it after any batch of events, and at `deadline`."""
        cluster = self.cluster
        cluster.now = now
        self._applications.before_pass()
        self._pools.lending.tick()
        again = True
        while again:
            self._apps.tick()
            self._groups.tick()
            actions = cluster.rooms.schedule(now)
            for action in actions:
                self._act(action)
            again = any(isinstance(action, Evict | GiveUp) for action in actions)  # these can free room at once
        self._deadlocks.tick()
        self._applications.after_pass()
        outbox, cluster.outbox = cluster.outbox, []
        return outbox

    def _act(self, action: Action) -> None:
        cluster = self.cluster
        match action:
            case Grant(lease):
                cluster.owner(lease.request).on_grant(lease)
            case Queued(lease) if isinstance(lease.request.id, Wish):
                self._applications.holdings.on_grant(lease, queued=True)
            case Changed(lease) if isinstance(lease.request.id, Wish):
                self._applications.holdings.on_changed(lease)
            case AskBack(lease, when_idle):
                self._pools.on_ask_back(lease, when_idle)
            case Warn(lease, deadline):
                cluster.owner(lease.request).on_warn(lease, deadline)
            case Evict(lease, reason, preempted):
                cause, verb = (Cause.PREEMPTED, "preempted") if preempted else (Cause.KILLED, "stopped")
                ending = Ending(cause, f"was {verb}. {reason.rstrip('.')}")
                cluster.owner(lease.request).on_evict(lease, ending)
            case GiveUp(request, reason):
                cluster.owner(request).on_give_up(request, reason)

    def deadline(self) -> float | None:
        deadlines = (
            self.cluster.rooms.next_deadline(),
            self._pools.lending.deadline(),
            self._deadlocks.deadline,
            self._applications.deadline,
        )
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def _speaks_for(self, member: Member, process: bytes) -> bool:
        person = self.cluster.users.get(process[ids.USER])
        return person is not None and (member.accounts is None or person.user in member.accounts)

    def _on_from_process(self, member: Member, message: FromProcess) -> None:
        process, cluster = message.process, self.cluster
        if process[ids.NODE] != member.id:
            return
        ticket, request = self._from_processes.decode_or_refuse(message.payload)
        if isinstance(request, Refusal):
            refusal = request
        elif not self._speaks_for(member, process):
            refusal = Refusal("AccessError", f"The node {member.name} may not speak for this account.")
        elif process[ids.APP] not in cluster.apps and type(request) not in self._open_to_all:
            refusal = Refusal("ClusterError", "This application has ended.")
        else:
            member.processes.add(process)
            return respond(Sender(process, ticket), self._from_processes.handlers[type(request)], request, cluster.tell)
        if ticket:
            cluster.tell(process, refusal, ticket)

    def _on_for_process(self, member: Member, message: ForProcess) -> None:
        if self._speaks_for(member, message.process):
            self.cluster.outbox.append((message.process[ids.NODE], message))

    def _on_process_gone(self, member: Member, message: ProcessGone) -> None:
        if message.process in member.processes:
            member.processes.remove(message.process)
            self._apps.on_process_gone(message.process)

    def _on_actor_unused(self, member: Member, message: ActorUnused) -> None:
        if message.actor[ids.NODE] == member.id and self._speaks_for(member, message.actor):
            self._actors.on_unused(message.actor)

    def _lease_on(self, member: Member, id: int) -> Lease | None:
        lease = self.cluster.rooms.leases.get(id)
        return lease if lease and lease.node == member.name else None

    def _on_lease_started(self, member: Member, message: LeaseStarted) -> None:
        if lease := self._lease_on(member, message.lease):
            self.cluster.owner(lease.request).on_started(lease, message)

    def _on_lease_ended(self, member: Member, message: LeaseEnded) -> None:
        if lease := self._lease_on(member, message.lease):
            self.cluster.rooms.release(lease.id, self.cluster.now)
            self.cluster.owner(lease.request).on_ended(lease, message)

    def _on_list_queues(self, sender: Sender, message: ListQueues) -> list[QueueInfo]:
        return [
            QueueInfo(use.name, use.leaf, use.used, use.guarantee, use.maximum, use.applications, use.waiting)
            for use in self.cluster.scheduler.usage(message.partition)
        ]
