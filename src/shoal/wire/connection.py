"""A service's end of a control connection, on the running asyncio loop."""

import asyncio
import socket
import sys
from collections.abc import Callable

import msgspec

from shoal.model.messages import Message
from shoal.wire.channel import Channel
from shoal.wire.codec import encode
from shoal.wire.frames import FrameError, frame


class Connection:
    """Never blocks. A peer that sends nonsense loses its connection and nothing else."""

    def __init__(self, sock: socket.socket, on_payload: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self.channel = Channel(sock, blocking=False)
        self.on_payload = on_payload
        self.on_close = on_close
        self.on_flushed: Callable[[], None] | None = None
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.channel.fd, self._read)

    def send(self, message: Message, ticket: int = 0) -> None:
        self.forward(encode(message, ticket))

    def forward(self, payload: bytes) -> None:
        if not self.closed and self.channel.write(frame(payload)):
            self._loop.add_writer(self.channel.fd, self._flush)

    def finish(self) -> None:
        """Deal with all that the peer has sent, then close."""
        if not self.closed:
            self._receive(self.channel.drain)
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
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
                    self.on_payload(payload)
        except (FrameError, msgspec.DecodeError) as error:
            print(f"shoal: closing a connection that sent a bad message: {error}", file=sys.stderr)
            payloads = None
        if payloads is None:
            self.close()

    def _flush(self) -> None:
        if self.channel.flush():
            self._loop.remove_writer(self.channel.fd)
            if self.on_flushed:
                self.on_flushed()


def serve(listener: socket.socket, on_accept: Callable[[socket.socket], None]) -> None:
    def accept() -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        on_accept(sock)

    listener.setblocking(False)
    asyncio.get_running_loop().add_reader(listener, accept)
