"""The head's connections to its agents, and its clock."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shoal.head.cluster import Member
from shoal.head.core import Head
from shoal.model.messages import Message
from shoal.model.messages.cluster import Heartbeat, Shutdown
from shoal.model.messages.membership import Join, Joined
from shoal.model.version import SHOAL_VERSION
from shoal.wire.codec import decoder, encode
from shoal.wire.connection import Connection

if TYPE_CHECKING:
    from shoal.wire.tls import Identity

_decode_join = decoder(Join)
_HEARTBEAT = encode(Heartbeat())
_BEATS = 10  # that a node must miss in order to be lost


class HeadService:
    def __init__(self, head: Head, node_timeout: float | None, log: Callable[[str], None]) -> None:
        self._head = head
        self._log = log
        self._interval = node_timeout / _BEATS if node_timeout else 0.0
        self._loop = asyncio.get_running_loop()
        self._agents: dict[bytes, Connection] = {}
        self._by_name: dict[str, Connection] = {}
        self._missed: dict[bytes, int] = {}  # counted, not timed, so that a pause of the head itself loses no node
        self._step_due = False
        self._timer: asyncio.TimerHandle | None = None
        if self._interval:
            self._count_beats()

    def join(self, connection: Connection, payload: bytes, peer: "Identity | None", revoked: list[int]) -> None:
        """Take the first message of an agent. `peer` is None for the head's own, in an embedded cluster."""
        join: Join = _decode_join(payload)[1]
        if join.version != SHOAL_VERSION or join.node in self._agents:
            connection.send(Shutdown(f"The head has Shoal {SHOAL_VERSION}, and this node has {join.version}."))
            return connection.close_when_flushed()
        spec, name, accounts = join.spec, join.spec.name if join.spec else "", None
        if peer:
            name, accounts = peer.name, peer.accounts
            if join.accounts is not None:
                accounts = tuple(each for each in join.accounts if accounts is None or each in accounts)
        if earlier := self._by_name.get(name):
            earlier.send(Shutdown("Another agent has joined with this node's credentials."))
            earlier.close()
        spec = spec and replace(spec, name=name, accounts=accounts)
        member = Member(join.node, name, spec, accounts, join.endpoint, peer.serial if peer else 0)
        self._head.on_join(member, self._loop.time())
        self._agents[join.node] = self._by_name[name] = connection
        self._missed[join.node] = 0
        connection.trust(partial(self._on_payload, join.node), partial(self._on_close, member))
        connection.send(Joined(accounts, self._interval, revoked, self._head.members.index(name) if spec else None))
        self._log(f"{name} has joined.")
        self._step_soon()

    def is_connected(self, name: str) -> bool:
        return name in self._by_name

    def broadcast(self, message: Message) -> None:
        for connection in self._agents.values():
            connection.send(message)

    def remove(self, name: str, reason: str) -> None:
        def remove() -> None:
            if connection := self._by_name.get(name):
                connection.send(Shutdown(reason))
                connection.close()
            self._head.members.remove(name)
            self._step_soon()

        self._step_soon()  # the answer leaves first: it may go to that very node
        self._loop.call_soon(remove)

    def _on_payload(self, node: bytes, payload: bytes) -> None:
        self._missed[node] = 0
        if payload != _HEARTBEAT:
            self._step_soon()
            self._head.on_payload(node, payload, self._loop.time())

    def _on_close(self, member: Member) -> None:
        del self._agents[member.id], self._by_name[member.name], self._missed[member.id]
        self._log(f"{member.name} is away.")
        self._step_soon()
        self._head.on_lost(member, self._loop.time())

    def _count_beats(self) -> None:
        self._loop.call_later(self._interval, self._count_beats)
        self._missed = {node: missed + 1 for node, missed in self._missed.items()}
        for node in [node for node, missed in self._missed.items() if missed > _BEATS]:
            self._agents[node].close()

    def _step_soon(self) -> None:
        if not self._step_due:  # many events share one pass
            self._step_due = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_due = False
        batches: dict[bytes, list[bytes]] = {}
        for node, message in self._head.step(self._loop.time()):
            batches.setdefault(node, []).append(encode(message))
        for node, payloads in batches.items():
            if connection := self._agents.get(node):
                connection.forward(*payloads)
        deadline = self._head.deadline()
        if deadline is not None and (self._timer is None or deadline < self._timer.when()):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._step()
