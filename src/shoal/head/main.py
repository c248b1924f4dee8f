"""A standing head: its listeners, who may connect to them, and what administrators ask of it."""

import contextlib
import os
import pwd
import socket
from functools import lru_cache, partial

from shoal import linux
from shoal.head.authority import issue
from shoal.head.core import Head
from shoal.head.journal import Journal
from shoal.head.registry import Registry
from shoal.head.service import HeadService
from shoal.model import config, ids
from shoal.model.errors import AccessError, ClusterError, ConfigError
from shoal.model.homes import Home
from shoal.model.messages.cluster import Credentials, Revocation, Shutdown
from shoal.model.messages.services import (
    ChangeNode,
    CreateToken,
    Enrol,
    GetAuthority,
    HeadOptions,
    HeadStarted,
    ListTokens,
    Reload,
    RevokeToken,
    TokenInfo,
)
from shoal.model.text import shown
from shoal.wire import tcp, tls
from shoal.wire.channel import listen
from shoal.wire.codec import Router, Sender
from shoal.wire.connection import Connection, greeted_by, serve
from shoal.wire.service import Life, log, serve_as_child

TOKEN_LIFETIME = 86400.0


class StandingHead:
    def __init__(self, policy: config.Config, source: str | None, journal: Journal, listen_at: str | None) -> None:
        self._source = source  # of the policy
        self._registry = registry = Registry(journal)
        self._listen = listen_at
        self.owner = linux.account(os.geteuid())[0]
        self._tls = tls.context(issue(registry.authority, "head", "head")[0], server=True, strangers=True)
        requests = {
            CreateToken: self._on_create_token,
            ListTokens: self._on_list_tokens,
            RevokeToken: self._on_revoke_token,
            Reload: self._on_reload,
            ChangeNode: self._on_change_node,
        }
        self._head = Head(
            policy,
            lru_cache(4096)(self._user_credentials) if listen_at else lambda user, node: None,
            requests,
            journal=journal,
            owner=self.owner,
        )
        self._head.members.groups_of = _groups_of
        self._cluster = self._head.cluster
        self.service = HeadService(self._head, policy.scheduler.node_timeout, log)
        self._strangers = Router({GetAuthority: lambda *_: registry.authority.certificate, Enrol: self._on_enrol})

    def _user_credentials(self, user: bytes, node: int) -> Credentials:
        return issue(self._registry.authority, "user", user.hex(), node=node)[0]

    # Machines

    def accept(self, sock: socket.socket) -> None:
        channel = tls.TlsChannel(sock, self._tls, lambda peer: peer.role in ("", "node"), blocking=False)
        greeted_by(channel, partial(self._on_greeting, channel))

    def _on_greeting(self, channel: tls.TlsChannel, connection: Connection, payload: bytes) -> None:
        peer = channel.peer
        assert peer
        if not peer.role:
            self._strangers.serve(b"", payload, lambda _, reply, ticket: connection.send(reply, ticket))
            connection.close_when_flushed()
        elif self._registry.is_member(peer.name, peer.serial):
            self.service.join(connection, payload, peer, self._registry.revoked())
        else:
            connection.send(Shutdown("This node has been removed from the cluster. `shoal join` adds it again."))
            connection.close_when_flushed()

    def _on_enrol(self, sender: Sender, request: Enrol) -> Credentials:
        def may_replace(issuer: str, owner: str) -> bool:
            return not self.service.is_connected(request.name) and issuer in (owner, self.owner)

        credentials = self._registry.enrol(request, may_replace)
        self._announce_revocations()
        log(f"Let in {request.name} with token {request.token}.")
        return credentials

    def _announce_revocations(self) -> None:
        if revoked := self._registry.revoked():
            self.service.broadcast(Revocation(revoked))

    # People

    def _user(self, sender: Sender) -> str:
        return self._cluster.users[sender.process[ids.USER]].user

    def _require(self, sender: Sender, owner: str | None, action: str) -> None:
        if self._user(sender) not in (self.owner, owner):
            raise AccessError(f"Only {' or '.join(dict.fromkeys(filter(None, (self.owner, owner))))} may {action}.")

    def first_token(self) -> str:
        accounts = (self.owner,) if os.geteuid() else None
        return self._registry.create_token(self.owner, accounts, TOKEN_LIFETIME).text()

    def _on_create_token(self, sender: Sender, request: CreateToken) -> HeadStarted:
        # Only root can act as others, and only as far as the node that vouches for it can.
        user = self._user(sender)
        most = self._cluster.members[sender.process[ids.NODE]].accounts if user == "root" else (user,)
        accounts = most if request.accounts is None else request.accounts
        if most is not None and (others := set(accounts or ()) - set(most)):
            raise AccessError(f"{user} cannot make a token for {shown(min(others))}, only for {', '.join(most)}.")
        return HeadStarted(self._listen, self._registry.create_token(user, accounts, request.lifetime).text())

    def _on_list_tokens(self, sender: Sender, request: ListTokens) -> list[TokenInfo]:
        return [token for token in self._registry.tokens() if self._user(sender) in (self.owner, token.issuer)]

    def _on_revoke_token(self, sender: Sender, request: RevokeToken) -> None:
        if all(token.id != request.id for token in self._on_list_tokens(sender, ListTokens())):
            raise ConfigError(f"You have no token {shown(request.id)}. `shoal token list` shows them.")
        self._registry.revoke_token(request.id)

    def _on_reload(self, sender: Sender, request: Reload) -> str:
        self._require(sender, None, "reload the configuration")
        if self._source is None:
            raise ConfigError("The cluster was started with no configuration file. Start it with --config.")
        self._cluster.scheduler.reload(config.load(self._source), self._cluster.now)
        log(f"Reloaded {self._source}.")
        return self._source

    def _on_change_node(self, sender: Sender, request: ChangeNode) -> None:
        name = request.name
        owner = self._registry.issuer_of(name)
        if owner is None or (request.change != "remove" and name not in self._cluster.nodes):
            raise ConfigError(f"There is no node {shown(name)}. `shoal nodes` shows them.")
        self._require(sender, owner, f"{request.change} {name}")
        if request.change != "remove":
            return self._head.members.set_draining(name, request.change == "drain")
        self._registry.remove_node(name)
        self._announce_revocations()
        self.service.remove(name, "This node has been removed from the cluster.")


def _groups_of(user: str) -> list[str]:
    try:
        return linux.account(pwd.getpwnam(user).pw_uid)[1]
    except KeyError:
        return []


async def start(options: HeadOptions, life: Life) -> HeadStarted:
    source = os.fsdecode(options.config) if options.config else None
    policy = config.load(source) if source else config.Config()
    home = Home(options.home)
    home.make()
    life.be_alone(home.file("head.lock"), "A head")
    listeners, listen_at = [], None
    if options.listen:
        host, port = tcp.split_address(options.listen)
        try:
            listeners.append(tcp.listen(host, port))
        except OSError as error:
            raise ClusterError(f"Cannot listen on {options.listen}: {error.strerror}.") from None
        listen_at = tcp.join_address(*listeners[0].getsockname()[:2])
    journal = life.cleanup.enter_context(contextlib.closing(Journal(home.file("head.db"))))
    head = StandingHead(policy, source, journal, listen_at)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(home.head)
    for listener in (*listeners, listen(home.head)):
        serve(listener, head.accept)
    life.cleanup.callback(os.unlink, home.head)

    def stop_cluster() -> None:
        """SIGTERM, in contrast, leaves the agents waiting for the head to come back."""
        head.service.shut_down("The cluster has been shut down.")
        life.over.set()

    life.on_signal(linux.STOP_CLUSTER, stop_cluster)
    log(f"The head is up{f' on {listen_at}' if listen_at else ''}.")
    return HeadStarted(listen_at, head.first_token())


def main() -> None:
    serve_as_child("head", start, HeadOptions)
