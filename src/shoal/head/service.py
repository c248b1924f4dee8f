"""The head's connections to its agents, and its clock."""

import asyncio
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shoal.head import trends
from shoal.head.cluster import Member
from shoal.head.core import STALE, Head
from shoal.model.messages import Message
from shoal.model.messages.cluster import Heartbeat, Shutdown
from shoal.model.messages.membership import Join, Joined, JoinVersion
from shoal.model.serials import Ranges
from shoal.model.version import SHOAL_VERSION
from shoal.wire.codec import decoder, encode
from shoal.wire.connection import Connection

if TYPE_CHECKING:
    from shoal.wire.tls import Identity

_decode_join = decoder(Join)
_decode_version = decoder(JoinVersion)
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
        self._step_due = self._sample_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._epoch = time.time() - self._loop.time()  # the head's time is Unix time, but never jumps
        self._stopped = False
        head.on_fault = traceback.print_exception
        head.start(self.now())
        self.step_soon()
        if self._interval:
            self._count_beats()

    def now(self) -> float:
        return self._loop.time() + self._epoch

    def join(self, connection: Connection, payload: bytes, peer: "Identity | None", revoked: Ranges) -> None:
        """Take the first message of an agent. `peer` is None for the head's own, in an embedded cluster."""
        if (version := _decode_version(payload)[1].version) != SHOAL_VERSION:
            text = f"The head has Shoal {SHOAL_VERSION}, and this node has {version}."
            return _refuse(connection, Shutdown(text, again=True))  # its jobs go on while one of them is upgraded
        join: Join = _decode_join(payload)[1]
        if join.node in self._agents or not self._head.expects(join):
            return _refuse(connection, STALE)
        spec, name, accounts = join.spec, join.spec.name if join.spec else "", None
        if peer:
            name, accounts = peer.name, peer.accounts
            # The shared account's agent can run anyone's work, so only its certificate limits it.
            shared = self._head.cluster.scheduler.config.scheduler.shared_account
            if join.accounts is not None and join.accounts != (shared,):
                accounts = tuple(each for each in join.accounts if accounts is None or each in accounts)
        if earlier := self._by_name.get(name):
            earlier.send(Shutdown("Another agent has joined with this node's credentials."))
            earlier.close()
        spec = spec and replace(spec, name=name, accounts=accounts)
        member = Member(join.node, name, spec, accounts, join.endpoint, peer.serial if peer else 0)
        self._head.on_join(member, join, self.now())
        self._agents[join.node] = self._by_name[name] = connection
        self._missed[join.node] = 0
        connection.trust(partial(self._on_payload, join.node), partial(self._on_close, member))
        connection.send(Joined(accounts, self._interval, revoked, self._head.members.index(name) if spec else None))
        self._log(f"{name} has joined.")
        self.step_soon()

    def is_connected(self, name: str) -> bool:
        return name in self._by_name

    def broadcast(self, message: Message) -> None:
        for connection in self._agents.values():
            connection.send(message)

    def shut_down(self, reason: str) -> None:
        """Stop every node. A head that merely exits leaves them working, and waiting for the next."""
        self._head.shut_down()
        self.broadcast(Shutdown(reason))
        self.stop()

    def stop(self) -> None:
        """Decide nothing more."""
        self._stopped = True
        for connection in self._agents.values():
            connection.on_payload, connection.on_close = lambda payload: None, lambda: None

    def remove(self, name: str, reason: str, *, for_good: bool = False) -> None:
        def remove() -> None:
            if connection := self._by_name.get(name):
                connection.send(Shutdown(reason))
                connection.close()
            self._head.abandon(name)
            self._head.members.remove(name, for_good=for_good)
            self.step_soon()

        self.step_soon()  # the answer leaves first: it may go to that very node
        self._loop.call_soon(remove)

    def _on_payload(self, node: bytes, payload: bytes) -> None:
        self._missed[node] = 0
        if payload != _HEARTBEAT:
            self.step_soon()
            self._head.on_payload(node, payload, self.now())

    def _on_close(self, member: Member) -> None:
        del self._agents[member.id], self._by_name[member.name], self._missed[member.id]
        self._log(f"{member.name} is away.")
        self.step_soon()
        self._head.on_lost(member, self.now())

    def _count_beats(self) -> None:
        self._loop.call_later(self._interval, self._count_beats)
        self._missed = {node: missed + 1 for node, missed in self._missed.items()}
        for node in [node for node, missed in self._missed.items() if missed > _BEATS]:
            self._agents[node].close()

    def step_soon(self) -> None:
        if not self._step_due:  # many events share one pass
            self._step_due = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_due = False
        if self._stopped:
            return
        batches: dict[bytes, list[bytes]] = {}
        began = self.now()
        for node, message in self._head.step(began):
            batches.setdefault(node, []).append(encode(message))
        self._head.meters.passes.add(self.now() - began)
        if not self._sample_due:
            self._sample_due = True
            self._loop.call_later(trends.PERIOD, self._sample)
        for node, payloads in batches.items():
            if connection := self._agents.get(node):
                connection.forward(*payloads)
        deadline = self._head.deadline()
        if deadline is not None and (self._timer is None or deadline - self._epoch < self._timer.when()):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline - self._epoch, self._on_timer)

    def _sample(self) -> None:
        self._sample_due = False
        if not self._stopped:
            self._head.trends.sample(self.now())

    def _on_timer(self) -> None:
        self._timer = None
        self._step()


def _refuse(connection: Connection, refusal: Shutdown) -> None:
    connection.send(refusal)
    connection.close_when_flushed()
