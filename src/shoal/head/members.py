"""Nodes joining, leaving and being asked about."""

from collections.abc import Callable

from msgspec.structs import replace

from shoal.head.apps import Apps
from shoal.head.cluster import Cluster, Member
from shoal.head.pools import Pools
from shoal.model import ids
from shoal.model.messages.cluster import Introduce, ListNodes, Locate, Located, NodeInfo, NodeLost
from shoal.model.messages.leases import Cause, Ending, LeaseEnded
from shoal.model.resources import Resources
from shoal.wire.codec import Sender


class Members:
    def __init__(self, cluster: Cluster, apps: Apps, pools: Pools) -> None:
        self._cluster = cluster
        self._scheduler = cluster.scheduler
        self._apps = apps
        self._pools = pools
        self.groups_of: Callable[[str], list[str]] = lambda user: []  # as the head's own machine has them
        self._indexes: dict[str, int] = {}
        self._askers: dict[bytes, set[bytes]] = {}  # by node: the agents that have asked where it is
        self.handlers = {ListNodes: self._on_list}
        self.agent_handlers = {Introduce: self._on_introduce, Locate: self._on_locate, NodeLost: self._on_severed}

    def index(self, name: str) -> int:
        return self._indexes[name]

    def join(self, member: Member) -> None:
        cluster = self._cluster
        if member.spec:
            self._scheduler.add_node(member.spec, cluster.now)
            earlier = cluster.nodes.get(member.name)
            cluster.nodes[member.name] = member
            self._indexes.setdefault(member.name, len(self._indexes))
            if earlier and earlier.draining:
                self.set_draining(member.name, True)
        cluster.members[member.id] = member

    def lose(self, member: Member) -> None:
        cluster = self._cluster
        del cluster.members[member.id]
        self._apps.on_node_lost(member.id)
        if member.spec:
            here = {id: lease for id, lease in cluster.rooms.leases.items() if lease.node == member.name}
            here |= {lease.id: lease for lease in self._scheduler.lose_node(member.name, cluster.now)}
            ending = Ending(Cause.NODE_LOST, f"was on {member.name}, which was lost")
            for id in sorted(here, reverse=True):  # what is inside a placement group's bundle goes before the bundle
                cluster.rooms.release(id, cluster.now)
                cluster.owner(here[id].request).on_ended(here[id], LeaseEnded(id, ending, used=True))
        for process in member.processes:
            self._apps.on_process_gone(process)
        # Only agents with processes of their own, or that have reached for it, can care.
        told = self._askers.pop(member.id, set()) | {id for id, other in cluster.members.items() if other.users}
        told.update(*(app.nodes for app in cluster.apps.values()))
        cluster.outbox += [(node, NodeLost(member.id)) for node in told]

    def set_draining(self, name: str, draining: bool) -> None:
        member = self._cluster.nodes[name]
        member.draining = draining
        if member.id in self._cluster.members:
            self._scheduler.set_draining(name, draining, self._cluster.now)

    def remove(self, name: str) -> None:
        """Forget a node that is away."""
        if self._cluster.nodes.pop(name, None):
            self._scheduler.remove_node(name, self._cluster.now)

    def _on_introduce(self, member: Member, message: Introduce) -> None:
        tag, users = ids.user_tag(message.user), self._cluster.users
        if (member.accounts is None or message.user in member.accounts) and users.get(
            tag, message
        ).user == message.user:
            # Anyone can join a machine of their own, so only one that root let in for all is believed about groups.
            users[tag] = message if member.accounts is None else Introduce(message.user, self.groups_of(message.user))
            member.users.add(tag)

    def _on_severed(self, member: Member, message: NodeLost) -> None:
        """Otherwise the other would wait for ever for answers that this one no longer sends."""
        self._cluster.outbox.append((message.node, NodeLost(member.id)))

    def _on_locate(self, asker: Member, message: Locate) -> None:
        found = self._cluster.members.get(message.node)
        if found:
            self._askers.setdefault(found.id, set()).add(asker.id)
        located = Located(message.node, found.endpoint, found.serial) if found else Located(message.node, None, 0)
        self._cluster.outbox.append((asker.id, located))

    def _on_list(self, sender: Sender, message: ListNodes) -> list[NodeInfo]:
        cluster, app = self._cluster, sender.process[ids.APP].hex()
        leaving: dict[str, Resources] = {}
        for lease in self._pools.leaving():
            leaving[lease.node] = leaving.get(lease.node, Resources()) + lease.resources
        nodes = []
        for name, member in cluster.nodes.items():
            assert member.spec
            up = member.id in cluster.members
            free = self._scheduler.available(name, app) + leaving.get(name, Resources()) if up else Resources()
            free = replace(free, cpus=min(free.cpus, member.spec.resources.cpus))  # what leaves may have been sublet
            host = member.endpoint.host if member.endpoint else ""
            state = "away" if not up else "draining" if member.draining else "up"
            nodes.append(NodeInfo(member.id, self._indexes[name], member.spec, state, host, free))  # type: ignore[arg-type]
        return nodes
