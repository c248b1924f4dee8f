"""An agent's connections to other agents. Each sends on the ones that it opened, so its messages keep their order."""

import socket
from collections.abc import Callable
from functools import partial

from shoal.agent.access import is_about, speaks_for
from shoal.agent.post import Post
from shoal.model.messages import Message
from shoal.model.messages.cluster import Credentials, Locate, Located, NodeLost
from shoal.wire import tcp, tls
from shoal.wire.codec import Router, encode
from shoal.wire.connection import Connection, greeted_by
from shoal.wire.frames import MAX_FRAME


class Peers:
    def __init__(self, post: Post, router: Router, credentials: Credentials, head_host: str, revoked: set[int]) -> None:
        self._post = post
        self._router = router
        self.credentials = credentials
        self._head_host = head_host
        self._revoked = revoked  # the agent adds to it
        self._places: dict[bytes, Located] = {}
        self._waiting: dict[bytes, list[Callable[[Located | None], None]]] = {}
        self._connections: dict[bytes, Connection] = {}
        self._unsent: dict[bytes, list[bytes]] = {}
        self._inbound: dict[Connection, int] = {}  # each with the serial of its certificate
        post.to_peer = self.send

    def is_member(self, peer: tls.Identity) -> bool:
        return peer.role == "node" and peer.serial not in self._revoked

    def close_revoked(self) -> None:
        for connection in [connection for connection, serial in self._inbound.items() if serial in self._revoked]:
            connection.close()

    def accept(self, sock: socket.socket) -> None:
        channel = tls.TlsChannel(sock, tls.context(self.credentials, server=True), self.is_member, blocking=False)

        def on_first(connection: Connection, payload: bytes) -> None:
            assert channel.peer
            self._inbound[connection] = channel.peer.serial
            receive = partial(self._receive, speaks_for(channel.peer.accounts))
            connection.trust(receive, partial(self._inbound.__delitem__, connection))

        greeted_by(channel, on_first)
        # Large messages can come in one read with the greeting, and nothing is read without a node's certificate.
        channel.decoder.limit = MAX_FRAME

    def _receive(self, users: Callable[[bytes], bool], payload: bytes) -> None:
        _, message = self._router.decode(payload)
        if is_about(message, users):
            self._router.handlers[type(message)](message)

    def locate(self, node: bytes, then: Callable[[Located | None], None]) -> None:
        """`then` is given where the node is, or None if it is lost."""
        if node in self._places or node in self._post.lost:
            return then(self._places.get(node))
        if node not in self._waiting:
            self._post.head.send(Locate(node))
        self._waiting.setdefault(node, []).append(then)

    def on_located(self, place: Located) -> None:
        if place.endpoint is None:
            return self.lose(place.node)
        self._places[place.node] = place
        for then in self._waiting.pop(place.node, ()):
            then(place)

    def host(self, place: Located) -> str:
        assert place.endpoint
        return place.endpoint.host or self._head_host

    def send(self, node: bytes, message: Message) -> None:
        if connection := self._connections.get(node):
            connection.send(message)
        elif node in self._unsent:
            self._unsent[node].append(encode(message))
        else:
            self._unsent[node] = [encode(message)]
            self.locate(node, partial(self._connect, node))

    def _connect(self, node: bytes, place: Located | None) -> None:
        unsent = self._unsent.pop(node)
        if place is None or place.endpoint is None:
            return
        try:
            sock = tcp.dial(self.host(place), place.endpoint.port)
        except OSError:
            return self._sever(node)
        context = tls.context(self.credentials, server=False)
        channel = tls.TlsChannel(sock, context, lambda peer: peer.serial == place.serial, blocking=False)
        # Messages may have been lost with it, so counts can no longer be trusted, whatever the head says.
        self._connections[node] = Connection(channel, lambda payload: None, partial(self._sever, node))
        self._connections[node].forward(b"", *unsent)  # the empty frame is the greeting

    def connection(self, node: bytes) -> Connection | None:
        return self._connections.get(node)

    def _sever(self, node: bytes) -> None:
        if node not in self._post.lost:
            self._post.head.send(NodeLost(node))
        self.lose(node)

    def lose(self, node: bytes) -> None:
        self._post.lose(node)
        self._places.pop(node, None)
        for then in self._waiting.pop(node, ()):
            then(None)
        if connection := self._connections.pop(node, None):
            connection.close()
