"""Tells processes about every node's devices, and the scheduler about the cards that others use."""

from shoal.head.cluster import Cluster, Member
from shoal.head.members import Members
from shoal.head.part import Part
from shoal.model.devices import NodeDevices
from shoal.model.messages.devices import CardsUnavailable, ListDevices
from shoal.model.messages.membership import Join
from shoal.wire.codec import Sender


class Devices(Part):
    def __init__(self, cluster: Cluster, members: Members) -> None:
        self._cluster = cluster
        self._members = members
        self.open_handlers = {ListDevices: self._on_list}
        self.agent_handlers = {CardsUnavailable: self._on_unavailable}

    def on_join(self, member: Member, join: Join) -> None:
        """What its last life reported no longer holds."""
        self._on_unavailable(member, CardsUnavailable({}))

    def _on_unavailable(self, member: Member, message: CardsUnavailable) -> None:
        if member.spec and member.spec.gpus:
            places = range(len(member.spec.gpus))
            member.unavailable = {place: reason for place, reason in message.reasons.items() if place in places}
            self._cluster.rooms.set_unavailable_cards(member.name, member.unavailable, self._cluster.now)

    def _on_list(self, sender: Sender, message: ListDevices) -> list[NodeDevices]:
        wanted = None if message.tasks is None else set(message.tasks)
        found = []
        for name, member in self._cluster.nodes.items():
            task = self._members.index(name)
            if member.spec and (wanted is None or task in wanted):
                alive = member.id in self._cluster.members
                found.append(NodeDevices(task, member.id, member.spec, alive, member.unavailable if alive else {}))
        return sorted(found, key=lambda node: node.task)
