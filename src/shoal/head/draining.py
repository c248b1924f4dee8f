"""The head's part in keeping objects safe: where a draining node may copy them, and whom to ask about lost ones."""

from shoal.head.cluster import Cluster, Member
from shoal.head.part import Part
from shoal.model import ids
from shoal.model.messages.custody import Evacuate, Evacuating, Hosts, ListHosts

_MAX_HEIRS = 16


class Draining(Part):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.agent_handlers = {Evacuating: self._on_evacuating, ListHosts: self._on_list_hosts}

    def _on_evacuating(self, member: Member, message: Evacuating) -> None:
        if not member.draining:
            return  # which ends the agent's rounds
        cluster = self._cluster
        leases = (*cluster.scheduler.leases.values(), *cluster.rooms.leases.values())
        vacant = not any(lease.node == member.name for lease in leases)
        member.drained = vacant and message.done
        heirs = {app: self._heirs(app) for app in message.apps if cluster.speaks_for(member, member.id + app)}
        cluster.outbox.append((member.id, Evacuate(heirs, vacant)))

    def _heirs(self, id: bytes) -> list[bytes]:
        """Nodes that it already uses, or else any that may serve its user, or else the gateway of its program."""
        cluster = self._cluster
        if not (app := cluster.apps.get(id)):
            return []
        able = [m for m in cluster.members.values() if not m.draining and cluster.speaks_for(m, m.id + id)]
        workers = [member.id for member in able if member.spec]
        heirs = [node for node in workers if node in app.nodes][:_MAX_HEIRS] or workers[:1]
        heirs = heirs or [member.id for member in able if member.id == app.audience[ids.NODE]]
        for node in heirs:
            cluster.open_app(id, node)
        return heirs or [b""]  # it lives, so its values must wait for a node to join

    def _on_list_hosts(self, member: Member, message: ListHosts) -> None:
        cluster, user = self._cluster, message.inquiry[ids.USER]
        apps = cluster.apps.items() if cluster.speaks_for(member, message.inquiry) else ()
        nodes = {node for id, app in apps if ids.user_of_app(id) == user for node in app.nodes}
        cluster.outbox.append((member.id, Hosts(message.inquiry, sorted(nodes))))
