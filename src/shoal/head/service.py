"""The head's sockets and clock."""

import asyncio
import socket
from functools import partial

from shoal.head.core import Head
from shoal.model.config import Config
from shoal.model.messages.cluster import Join
from shoal.wire.codec import decoder
from shoal.wire.connection import Connection

_decode_join = decoder(Join)


class HeadService:
    def __init__(self, config: Config) -> None:
        self._head = Head(config)
        self._loop = asyncio.get_running_loop()
        self._agents: dict[bytes, Connection] = {}
        self._step_due = False
        self._timer: asyncio.TimerHandle | None = None

    def accept(self, sock: socket.socket) -> None:
        def on_join(payload: bytes) -> None:
            _, join = _decode_join(payload)
            self._head.on_join(join, self._loop.time())
            self._agents[join.node] = connection
            connection.on_payload = partial(self._on_payload, join.node)

        connection = Connection(sock, on_join, lambda: None)

    def _on_payload(self, node: bytes, payload: bytes) -> None:
        if not self._step_due:  # many events share one pass
            self._step_due = True
            self._loop.call_soon(self._step)
        self._head.on_payload(node, payload, self._loop.time())

    def _step(self) -> None:
        self._step_due = False
        for node, message in self._head.step(self._loop.time()):
            self._agents[node].send(message)
        deadline = self._head.deadline()
        if deadline is not None and (self._timer is None or deadline < self._timer.when()):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._step()
