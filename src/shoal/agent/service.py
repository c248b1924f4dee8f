"""An agent's connections: to the head, and from the processes on its node."""

import grp
import itertools
import os
import pwd
import socket
from functools import partial

from shoal import linux
from shoal.agent.leases import Leases
from shoal.agent.objects import Objects
from shoal.agent.orphans import Orphans
from shoal.agent.output import Log
from shoal.agent.post import Post
from shoal.model import ids
from shoal.model.messages import ForHead, ForProcess, FromProcess
from shoal.model.messages.actors import ActorOver
from shoal.model.messages.cluster import (
    Admit,
    CloseApp,
    Hello,
    Join,
    OpenApp,
    ProcessGone,
    ReadLogs,
    Register,
    Sync,
    Welcome,
)
from shoal.model.nodes import NodeSpec
from shoal.store.arenas import Arenas
from shoal.wire.channel import listen
from shoal.wire.codec import LATER, Router, Sender, answer, decoder, encode
from shoal.wire.connection import Connection, serve

_decode_greeting = decoder(Hello, ReadLogs)


class Agent:
    def __init__(self, spec: NodeSpec, folder: str, arenas: Arenas, head: socket.socket) -> None:
        self.folder = folder
        self.address = os.path.join(folder, "agent")
        self._node = ids.random_id()
        self._serials = itertools.count()
        self._arenas = arenas
        self._logs: dict[bytes, Log] = {}  # by application, for as long as it is here
        self._drivers: dict[bytes, int] = {}  # the account of each program's own process

        self._post = post = Post(Connection(head, lambda payload: self._from_head.notify(payload), lambda: None))
        self._objects = Objects(post, arenas)
        self._orphans = Orphans(post, self._objects)
        self._leases = Leases(self, spec, post, self._objects)
        self._from_head = Router(
            {
                ForProcess: lambda message: post.forward(message.process, message.payload),
                OpenApp: self._on_open_app,
                CloseApp: lambda message: self._leases.close_app(message.app, partial(self._forget_app, message.app)),
                ActorOver: self._objects.on_actor_over,
            },
            self._leases.head_handlers,
        )
        self._from_processes = Router(
            {
                ForHead: lambda sender, message: post.head.send(FromProcess(sender.process, message.payload)),
                ForProcess: lambda sender, message: post.forward(message.process, message.payload),
                Register: self._on_register,
                Sync: lambda sender, message: None,
            },
            self._objects.handlers,
            self._orphans.handlers,
            self._leases.handlers,
        )
        post.head.send(Join(self._node, spec))
        serve(listen(self.address), self._on_accept)

    def welcome(self, app: bytes) -> Welcome:
        process = ids.process_id(self._node, app, next(self._serials))
        return Welcome(process, os.fsencode(self.address), self._arenas.spill_dir)

    def adopt(self, process: bytes, sock: socket.socket) -> None:
        """A worker's holds last until it has exited, since it can read shared memory until then."""
        self._post.processes[process] = Connection(sock, partial(self._on_payload, process), lambda: None)

    def _on_payload(self, process: bytes, payload: bytes) -> None:
        self._from_processes.serve(process, payload, self._post.tell)

    def _on_accept(self, sock: socket.socket) -> None:
        def on_greeting(payload: bytes) -> None:
            _, greeting = _decode_greeting(payload)
            if greeting.app is not None and greeting.app not in self._logs:
                connection.close()
            elif isinstance(greeting, ReadLogs):
                self._logs[greeting.app].attach(connection)
            else:
                self._on_hello(connection, greeting)

        connection = Connection(sock, on_greeting, lambda: None)

    def _on_hello(self, connection: Connection, hello: Hello) -> None:
        app = hello.app or ids.random_id()
        welcome = self.welcome(app)
        process, sock = welcome.process, connection.channel.sock
        if hello.app is None:
            self._logs[app] = Log()
            self._drivers[process] = linux.peer_credentials(sock)[1]
        self._post.processes[process] = connection
        connection.on_payload = partial(self._on_payload, process)
        connection.on_close = partial(self.on_process_gone, process)
        try:
            socket.send_fds(sock, [encode(answer(welcome))], [self._arenas.open(app)])
        except OSError:
            connection.close()

    def _on_register(self, sender: Sender, message: Register) -> object:
        user, groups = _account(self._drivers[sender.process])
        self._post.head.send(Admit(sender.process, sender.ticket, user, groups, message))
        return LATER

    def _on_open_app(self, message: OpenApp) -> None:
        log = self._logs.setdefault(message.app, Log())
        self._leases.open_app(message.app, message.program, self._arenas.open(message.app), log)

    def on_process_gone(self, process: bytes) -> None:
        connection = self._post.processes[process]
        connection.finish()
        del self._post.processes[process]
        self._post.head.send(ProcessGone(process))
        app = process[ids.APP]
        is_driver = self._drivers.pop(process, None) is not None
        if is_driver:
            self._arenas.seal(app)  # the program can still read its views, although it holds nothing any more
        self._objects.on_process_gone(process, self._orphans.on_process_gone(process))
        if is_driver and app not in self._leases.apps:
            self._forget_app(app)

    def _forget_app(self, app: bytes) -> None:
        self._objects.on_app_closed(app)
        if log := self._logs.pop(app, None):
            log.close()


def _account(uid: int) -> tuple[str, list[str]]:
    """An account's name and groups. In a container it may have neither."""
    try:
        account = pwd.getpwuid(uid)
        gids = os.getgrouplist(account.pw_name, account.pw_gid)
    except KeyError:
        return str(uid), []
    groups = []
    for gid in gids:
        try:
            groups.append(grp.getgrgid(gid).gr_name)
        except KeyError:
            groups.append(str(gid))
    return account.pw_name, groups
