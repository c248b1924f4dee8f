"""Reaching the head, and trading a token for a node's credentials."""

import hmac
import socket
import ssl
from typing import TypeVar

from shoal.model.errors import ClusterError
from shoal.model.messages import Message
from shoal.model.messages.cluster import Credentials
from shoal.model.messages.services import Enrol, GetAuthority, LoggedIn, LogIn
from shoal.model.tokens import Token, fingerprint
from shoal.wire import tcp, tls
from shoal.wire.channel import connect
from shoal.wire.codec import decode_reply, encode, outcome
from shoal.wire.frames import SMALL_FRAME, FrameDecoder, frame

T = TypeVar("T")

_TIMEOUT = 10.0


def reach(head: str) -> socket.socket:
    """`head` is HOST:PORT, or the path of its socket."""
    try:
        if head.startswith("/"):
            return connect(head)
        return tcp.tuned(socket.create_connection(tcp.split_address(head), _TIMEOUT))
    except OSError as error:
        raise ClusterError(f"No head answers at {head}: {error.strerror or error}.") from None


def _ask(head: str, authority: bytes, question: Message, kind: type[T]) -> T:
    context = tls.context(Credentials(authority, b"", b""), server=False, strangers=not authority)
    sock = reach(head)
    sock.settimeout(_TIMEOUT)
    try:
        with sock, context.wrap_socket(sock) as secure:
            if authority and tls.identity(secure.getpeercert()).role != "head":
                raise ssl.SSLError("it is not the head")
            secure.sendall(frame(encode(question, 1)))
            decoder = FrameDecoder(SMALL_FRAME)
            while data := secure.recv(65536):
                for payload in decoder.feed(data):
                    return outcome(decode_reply(payload)[1], kind)
            raise EOFError("it closed the connection")
    except ClusterError:
        raise
    except (OSError, EOFError) as error:
        raise ClusterError(f"What answers at {head} is not a Shoal head: {error}.") from None


def _authority(head: str, token: Token) -> bytes:
    authority = _ask(head, b"", GetAuthority(), bytes)
    if not hmac.compare_digest(fingerprint(authority), token.pin):
        raise ClusterError(f"The token is not for the cluster at {head}. Its secret was not sent.")
    return authority


def enrol(head: str, token: Token, name: str) -> Credentials:
    return _ask(head, _authority(head, token), Enrol(token.id, token.secret, name), Credentials)


def log_in(head: str, token: Token) -> LoggedIn:
    return _ask(head, _authority(head, token), LogIn(token.id, token.secret), LoggedIn)
