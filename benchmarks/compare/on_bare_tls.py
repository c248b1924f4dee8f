"""What a transfer between nodes would measure as a bare Python TLS stream over loopback.

One process holds the array and sends it with a single `sendall`. Another calls `recv_into` on a buffer of the whole
size. They use Shoal's own TLS contexts and socket options, so the version and the cipher are the same.

Pages are treated alike on both sides of the comparison. In `transfer_fresh` this buffer, like the receiving node's
store, has never been touched. In `transfer_reused` both have been written by an earlier transfer. The sender's array is
complete, and the connection open, before the clock starts.
"""

import mmap
import multiprocessing
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.compare import measure, tasks
from benchmarks.compare.measure import TRANSFER_BYTES, Effort
from shoal.head.access.authority import issue, new_authority
from shoal.model.messages.cluster import Credentials
from shoal.wire import tcp, tls


def _send(listener: socket.socket, credentials: Credentials) -> None:
    with tls.context(credentials, server=True).wrap_socket(listener.accept()[0], server_side=True) as stream:
        while size := int.from_bytes(stream.recv(8)):
            array = tasks.pattern(size)
            stream.sendall(b"!")  # it is made
            stream.recv(1)  # the clock has started
            stream.sendall(array)  # type: ignore[arg-type]


@contextmanager
def session(_: str) -> Iterator[ssl.SSLSocket]:
    credentials, _serial = issue(new_authority(), "node", "bare")
    with tcp.listen("127.0.0.1") as listener:
        sender = multiprocessing.get_context("fork").Process(target=_send, args=(listener, credentials), daemon=True)
        sender.start()
        sock = tcp.tuned(socket.create_connection(listener.getsockname()))
    with tls.context(credentials, server=False).wrap_socket(sock) as stream:
        yield stream
    sender.join()


def _transfer(stream: ssl.SSLSocket, buffer: memoryview, size: int) -> float:
    def receive() -> memoryview:
        stream.sendall(b"!")
        filled = 0
        while filled < size:
            if not (count := stream.recv_into(buffer[filled:])):
                raise ConnectionResetError("The sender has gone.")
            filled += count
        return buffer[:size]

    stream.sendall(size.to_bytes(8))
    stream.recv(1)
    return measure.arrival(receive, size)


def _untouched() -> memoryview:
    """A `bytearray` would be written as it is made."""
    return memoryview(mmap.mmap(-1, TRANSFER_BYTES, mmap.MAP_PRIVATE))


def transfer_fresh(stream: ssl.SSLSocket, effort: Effort) -> float:
    return measure.fresh_transfer_rate(partial(_transfer, stream, _untouched()))


def transfer_reused(stream: ssl.SSLSocket, effort: Effort) -> float:
    return measure.reused_transfer_rate(effort, partial(_transfer, stream, _untouched()))
