"""A worker's end of one caller's link. `shoal.runtime.links` has the format."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from pickle import dumps, loads
from typing import TYPE_CHECKING, Any

from shoal.model import ids
from shoal.model.messages.leases import Need
from shoal.model.messages.objects import LateReply
from shoal.runtime.refs import ship
from shoal.runtime.values import SCALARS
from shoal.wire.channel import Channel
from shoal.wire.frames import frame

if TYPE_CHECKING:
    from shoal.runtime.core import Runtime
    from shoal.runtime.objects import Ref


class Peer:
    def __init__(self, runtime: Runtime, channel: Channel) -> None:
        self._runtime = runtime
        self.channel = channel
        self.process = b""
        self.lease = 0
        self.need: Need | None = None
        self.gone = False
        self._sending = threading.Lock()

    def introduce(self, payload: bytes) -> None:
        self.process, self.lease, self.need = loads(payload)

    def call_id(self, serial: int) -> bytes:
        return ids.call_id(self.process, serial)

    def reply(self, serial: int, value: Any, extra: float) -> None:
        """From any thread. It has left when this returns."""
        refs: list[Ref] = []
        if type(value) in SCALARS:
            payload = dumps((serial, value, extra), 5)
        else:
            payload, refs = ship((serial, value, extra))
            if refs:
                self._runtime.reactor.run(self._runtime.objects.grant, self.process, refs)
        if not self.send(frame(payload)) and serial > 0:
            id = self.call_id(serial)
            self._runtime.reactor.run(self._runtime.objects.grant, id, refs)
            self._runtime.session.tell_agent(id[ids.NODE], LateReply(id, payload, [ref.binary() for ref in refs]))

    def send(self, data: bytes) -> bool:
        """Whether the caller is still there."""
        try:
            with self._sending:
                self.channel.send(data)
        except OSError:
            self.gone = True
            return False
        return True

    def is_listening(self) -> bool:
        poll = select.poll()
        poll.register(self.channel.fd, select.POLLRDHUP)
        return not self.gone and not poll.poll(0)

    def stop_replying(self) -> None:
        """The caller reads what has been written, and then the end of the stream."""
        with self._sending, contextlib.suppress(OSError):
            self.gone = True
            self.channel.sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._sending:
            self.gone = True
            self.channel.close()
