"""A caller's connection to one worker.

Both ends are the same user's processes on the same Python, so frames are pickles.
To the worker: first (caller, lease, need), then (epoch, functions to learn or forget, calls).
To the caller: (serial, result, seconds taken), or (-serial, item, index) from a generator.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from shoal.model.messages.leases import Need
from shoal.runtime.calls import Call, Calls
from shoal.runtime.refs import ship
from shoal.wire.channel import Channel, connect
from shoal.wire.frames import frame


class Link:
    """If the worker dies, the link only falls silent: the services say why, and what had started."""

    def __init__(
        self,
        calls: Calls,
        worker: bytes,
        address: bytes,
        on_replies: Callable[[list[bytes]], None],
        lease: int = 0,
        need: Need | None = None,
    ) -> None:
        self.worker = worker
        self.lease = lease
        self._calls = calls
        self._reactor = calls.session.reactor
        self._on_replies = on_replies
        self._known: set[int] = set()  # the functions that the worker has
        try:
            self.channel: Channel | None = Channel(connect(os.fsdecode(address)), blocking=False)
        except (FileNotFoundError, ConnectionRefusedError):
            self.channel = None
            return
        calls.links.add(self)
        self._reactor.watch(self.channel, self._on_read)
        self._reactor.write(self.channel, frame(pickle.dumps((calls.session.process, lease, need), 5)))

    def send(self, calls: Sequence[Call], epoch: int = 0) -> None:
        functions: dict[int, Any] | None = None
        batch = []
        for call in calls:
            call.link = self
            target = call.target
            code = target.code
            if code is not None and code.number not in self._known:
                self._known.add(code.number)
                functions = functions or {}
                functions[code.number] = code.value
            batch.append((call.serial, target.routine, call.args, call.kwargs))
        if self.channel is not None:
            payload, refs = ship((epoch, functions, batch))
            if refs:
                self._calls.objects.grant(self.worker, refs)
            self._reactor.write(self.channel, frame(payload))

    def forget(self, function: int) -> None:
        if function in self._known and self.channel:
            self._known.remove(function)
            self._reactor.write(self.channel, frame(pickle.dumps((0, {function: None}, []), 5)))

    def _on_read(self, payloads: list[bytes] | None) -> None:
        if payloads is None:
            self.close()
        else:
            self._on_replies(payloads)

    def drain(self) -> None:
        """Take every reply that has been written. The worker learns that it can write no more."""
        if channel := self.channel:
            self.channel = None
            self._calls.links.discard(self)
            payloads = channel.drain()
            self._reactor.drop(channel)
            if payloads:
                self._on_replies(payloads)

    def close(self) -> None:
        if self.channel:
            # A frame that never arrived would leave its refs held.
            self._reactor.drop(self.channel, flushed=self.channel.sock.fileno() >= 0)
            self.channel = None
            self._calls.links.discard(self)
