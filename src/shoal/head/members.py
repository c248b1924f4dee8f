"""Nodes joining, leaving and being asked about."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from shoal.head.cluster import Cluster, Member
from shoal.head.part import Part
from shoal.head.work.apps import Apps
from shoal.head.work.pools import Pools, lost_with
from shoal.model import ids
from shoal.model.messages.cluster import Endpoint, Introduce, ListNodes, Locate, Located, NodeInfo, NodeLost
from shoal.model.messages.custody import Evacuate
from shoal.model.messages.leases import LeaseEnded
from shoal.model.messages.membership import Relay
from shoal.model.nodes import NodeSpec
from shoal.model.resources import Resources
from shoal.wire.codec import Sender


class _Record(Struct):
    id: bytes
    spec: NodeSpec | None
    accounts: tuple[str, ...] | None
    endpoint: Endpoint | None
    serial: int
    draining: bool
    present: bool


class Members(Part):
    def __init__(self, cluster: Cluster, apps: Apps, pools: Pools) -> None:
        self._cluster = cluster
        self._scheduler = cluster.scheduler
        self._apps = apps
        self._pools = pools
        self.groups_of: Callable[[str], list[str]] = lambda user: []  # as the head's own machine has them
        self._indexes = {name.decode(): index for name, index in cluster.journal.load("index", int).items()}
        self._askers: dict[bytes, set[bytes]] = {}  # by node: the agents that have asked where it is
        self.open_handlers = {ListNodes: self._on_list}
        self.agent_handlers = {Introduce: self.on_introduce, Locate: self._on_locate, Relay: self._on_relay}

    def index(self, name: str) -> int:
        if name not in self._indexes:
            index = self._indexes[name] = max(self._indexes.values(), default=-1) + 1
            self._cluster.journal.save("index", name.encode(), lambda: index)
        return self._indexes[name]

    def remembered(self) -> list[tuple[Member, bool]]:
        """As the journal has them, each with whether it was present."""
        return [
            (
                Member(it.id, name.decode(), it.spec, it.accounts, it.endpoint, it.serial, draining=it.draining),
                it.present,
            )
            for name, it in self._cluster.journal.load("node", _Record).items()
        ]

    def save(self, member: Member, *, present: bool) -> None:
        journal, key = self._cluster.journal, member.name.encode()
        if member.spec or present:
            about = member.id, member.spec, member.accounts, member.endpoint, member.serial
            journal.save("node", key, lambda: _Record(*about, member.draining, present))
        elif member.name in self._cluster.nodes:  # it has been a gateway since
            self.save(self._cluster.nodes[member.name], present=False)
        else:
            journal.forget("node", key)

    def join(self, member: Member) -> None:
        cluster = self._cluster
        cluster.members[member.id] = member
        if member.spec:
            self._scheduler.add_node(member.spec, cluster.now)
            earlier = cluster.nodes.get(member.name, member)
            cluster.nodes[member.name] = member
            self.index(member.name)
            if earlier.draining:
                self.set_draining(member.name, True)
        self.save(member, present=True)

    def lose(self, member: Member) -> None:
        cluster = self._cluster
        del cluster.members[member.id]
        self.save(member, present=False)
        self._apps.forget_node(member.id)
        if member.spec:
            here = {id: lease for id, lease in cluster.rooms.leases.items() if lease.node == member.name}
            here |= {lease.id: lease for lease in self._scheduler.lose_node(member.name, cluster.now)}
            for id in sorted(here, reverse=True):  # what is inside a placement group's bundle goes before the bundle
                cluster.end(here[id], LeaseEnded(id, lost_with(member.name), used=True))
        for process in sorted(member.processes):
            self._apps.on_process_gone(process)

    def announce_loss(self, member: Member) -> None:
        """Only agents with processes of their own, or that have reached for it, can care."""
        cluster = self._cluster
        told = self._askers.pop(member.id, set()) | {id for id, other in cluster.members.items() if other.users}
        told.update(*(app.nodes for app in cluster.apps.values()))
        cluster.outbox += [(node, NodeLost(member.id)) for node in sorted(told)]
        for askers in self._askers.values():
            askers.discard(member.id)

    def set_draining(self, name: str, draining: bool) -> None:
        member = self._cluster.nodes[name]
        member.draining, member.drained = draining, False
        self.save(member, present=member.id in self._cluster.members)
        if member.id in self._cluster.members:
            self._cluster.update_standing(member)
            if draining:
                self._cluster.outbox.append((member.id, Evacuate({}, vacant=False)))

    def remove(self, name: str, *, for_good: bool = False) -> None:
        """Forget a node that is away. `for_good` frees its number in the names of devices too."""
        cluster = self._cluster
        if cluster.nodes.pop(name, None):
            self._scheduler.remove_node(name, cluster.now)
        cluster.journal.forget("node", name.encode())
        if for_good and self._indexes.pop(name, None) is not None:
            cluster.journal.forget("index", name.encode())

    def on_introduce(self, member: Member, message: Introduce) -> None:
        tag, users = ids.user_tag(message.user), self._cluster.users
        if self._cluster.may_act_for(member, message.user) and users.get(tag, message).user == message.user:
            # Anyone can join a machine of their own, so only one that root let in for all is believed about groups.
            if member.accounts is None and member.name not in self._cluster.guests:
                users[tag] = message
            elif member.name not in self._cluster.guests or tag not in users:
                users[tag] = Introduce(message.user, self.groups_of(message.user))
            member.users.add(tag)

    def _on_relay(self, member: Member, message: Relay) -> None:
        if message.node in self._cluster.members:
            relayed = replace(message, node=member.id, serial=member.serial, accounts=member.accounts)
            self._cluster.outbox.append((message.node, relayed))
        else:
            self._cluster.outbox.append((member.id, NodeLost(message.node)))

    def _on_locate(self, asker: Member, message: Locate) -> None:
        found = self._cluster.members.get(message.node)
        if found:
            self._askers.setdefault(found.id, set()).add(asker.id)
        located = Located(message.node, found.endpoint, found.serial) if found else Located(message.node, None, 0)
        self._cluster.outbox.append((asker.id, located))

    def _on_list(self, sender: Sender, message: ListNodes) -> list[NodeInfo]:
        cluster = self._cluster
        app = cluster.apps.get(sender.process[ids.APP])
        lender = (app.account, app.home or 0) if app else (None, 0)
        leaving: dict[str, Resources] = {}
        for lease in self._pools.leaving():
            leaving[lease.node] = leaving.get(lease.node, Resources()) + (
                lease.resources if lease.request.home == lender[1] else self._scheduler.beside_home(lease)
            )
        nodes = []
        for name, member in cluster.nodes.items():
            assert member.spec
            up = member.id in cluster.members
            free = self._scheduler.available(name, *lender) + leaving.get(name, Resources()) if up else Resources()
            free = replace(free, cpus=min(free.cpus, member.spec.resources.cpus))  # what leaves may have been sublet
            host = member.endpoint.host if member.endpoint else ""
            nodes.append(NodeInfo(member.id, self._indexes[name], member.spec, cluster.state(member), host, free))
        return nodes
