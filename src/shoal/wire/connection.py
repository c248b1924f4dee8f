"""A service's end of a control connection, on the running asyncio loop."""

import asyncio
import socket
import sys
import traceback
from collections.abc import Callable
from functools import partial

import msgspec

from shoal.model.messages import Message
from shoal.wire.channel import Channel
from shoal.wire.codec import encode
from shoal.wire.frames import MAX_FRAME, SMALL_FRAME, FrameError, frame

_GREETING_TIMEOUT = 30.0


class Connection:
    """Never blocks. A peer that sends nonsense loses its connection and nothing else."""

    def __init__(
        self, channel: Channel, on_payload: Callable[[bytes], None], on_close: Callable[[], None] = lambda: None
    ) -> None:
        self.channel = channel
        self.on_payload = on_payload
        self.on_close = on_close
        self.on_flushed: Callable[[], None] | None = None
        self.closed = False
        self.timeout: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(channel.fd, self._read)
        channel.on_backlog = partial(self._loop.add_writer, channel.fd, self._flush)
        channel.start()

    def trust(self, on_payload: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        """Lift the limits of `greeted_by`, now that the peer is known."""
        self.on_payload, self.on_close = on_payload, on_close
        self.channel.decoder.limit = MAX_FRAME
        if self.timeout:
            self.timeout.cancel()

    def send(self, message: Message, ticket: int = 0) -> None:
        self.forward(encode(message, ticket))

    def forward(self, *payloads: bytes) -> None:
        if not self.closed:
            self.channel.write(b"".join(map(frame, payloads)))

    def close_when_flushed(self) -> None:
        self.on_payload = lambda payload: None
        if self.channel.backlog:
            self.on_flushed = self.close
        else:
            self.close()

    def finish(self) -> None:
        """Deal with all that the peer has sent, then close."""
        if not self.closed:
            self._receive(self.channel.drain)
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self.timeout:
                self.timeout.cancel()
            self._loop.remove_reader(self.channel.fd)
            self._loop.remove_writer(self.channel.fd)
            self.channel.close()
            self.on_close()

    def _read(self) -> None:
        self._receive(self.channel.read)

    def _receive(self, read: Callable[[], list[bytes] | None]) -> None:
        try:
            payloads = read()
            for payload in payloads or ():
                if not self.closed:
                    self._handle(payload)
        except (FrameError, msgspec.DecodeError) as error:
            print(f"shoal: closing a connection that sent a bad message: {error}", file=sys.stderr)
            payloads = None
        if payloads is None:
            self.close()

    def _handle(self, payload: bytes) -> None:
        try:
            self.on_payload(payload)
        except msgspec.DecodeError:
            raise
        except Exception:
            traceback.print_exc()  # a fault of ours, for which the other messages of this read must not be lost

    def _flush(self) -> None:
        if self.channel.flush():
            self._loop.remove_writer(self.channel.fd)
            if self.on_flushed:
                self.on_flushed()


def greeted_by(channel: Channel, on_greeting: Callable[[Connection, bytes], None], limit: int = SMALL_FRAME) -> None:
    """Wait for a stranger's first message, which must be small and come soon."""
    channel.decoder.limit = limit
    connection: Connection = Connection(channel, lambda payload: on_greeting(connection, payload))
    connection.timeout = asyncio.get_running_loop().call_later(_GREETING_TIMEOUT, connection.close)


def serve(listener: socket.socket, on_accept: Callable[[socket.socket], None]) -> None:
    def accept() -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        on_accept(sock)

    listener.setblocking(False)
    asyncio.get_running_loop().add_reader(listener, accept)
