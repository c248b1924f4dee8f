"""An agent's connections: to the head, from the processes on its node and, by way of `Peers`, to other agents."""

import asyncio
import contextlib
import itertools
import os
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from shoal import linux
from shoal.agent import hardware
from shoal.agent.access import is_about
from shoal.agent.apps import Account, LocalApp
from shoal.agent.cards import Cards
from shoal.agent.leases import Leases
from shoal.agent.objects import Objects
from shoal.agent.orphans import Orphans
from shoal.agent.post import Post
from shoal.agent.replicas import Replicas
from shoal.model import ids
from shoal.model.devices import NodeDevices
from shoal.model.messages import ForAgent, ForHead, ForProcess, FromProcess, Message, Refusal
from shoal.model.messages.actors import ActorOver, Launching
from shoal.model.messages.cluster import (
    AppClosed,
    CloseApp,
    Credentials,
    Endpoint,
    Gone,
    Heartbeat,
    Hello,
    Introduce,
    Join,
    Joined,
    Located,
    NodeLost,
    OpenApp,
    Output,
    Printed,
    ProcessGone,
    ReadLogs,
    Revocation,
    Shutdown,
    Sync,
    Watch,
    Welcome,
)
from shoal.model.messages.devices import CardsUnavailable, LocalDevices
from shoal.model.messages.objects import Count
from shoal.model.messages.services import NodeOptions
from shoal.model.nodes import NodeSpec
from shoal.model.resources import Resources
from shoal.model.version import SHOAL_VERSION
from shoal.store.arenas import Arenas
from shoal.wire.channel import Channel, listen
from shoal.wire.codec import Router, Sender, answer, decoder, encode, respond
from shoal.wire.connection import Connection, greeted_by, serve

if TYPE_CHECKING:
    from shoal.agent.bulk import Bulk
    from shoal.agent.peers import Peers

_decode_greeting = decoder(Hello, ReadLogs)
_STORE_SHARE = 0.3  # of the machine's memory, as in Ray


class Agent:
    """`options` of None makes a gateway. What is pushed on `cleanup` ends its work and removes its files.

    `program` is the id of the process that embeds it, if any.
    """

    def __init__(
        self,
        name: str,
        options: NodeOptions | None,
        cleanup: contextlib.ExitStack,
        *,
        shared: bool,
        program: int | None = None,
    ) -> None:
        self._spec = _describe(name, options) if options else None
        options = options or NodeOptions()
        self._shared = shared  # whether other accounts may use it
        self.folder = self._make_folder(options.temp_dir, cleanup)
        self._spill_root = self._make_folder(options.spill_dir, cleanup) if options.spill_dir else self.folder
        cleanup.callback(linux.end_descendants)
        self.address = os.path.join(self.folder, "agent")
        self.bind_host: str | None = None  # where workers listen for other nodes, if there can be any
        self.public_host = self._head_host = ""
        self.joined: asyncio.Future[Joined | Shutdown | None] = asyncio.get_running_loop().create_future()
        self.on_leave: Callable[[Shutdown | None], None] = lambda reason: None  # None if the head just went
        self._endpoint: Endpoint | None = None
        self._peers: Peers | None = None
        self._bulk: Bulk | None = None
        self._accounts: tuple[str, ...] | None = ()
        self._serials = itertools.count()
        self._arenas = Arenas(options.object_store_memory or int(hardware.usable_memory() * _STORE_SHARE))
        self._apps: dict[bytes, LocalApp] = {}

        self._post = post = Post()
        self.node = post.node
        self._objects = objects = Objects(post, self._arenas)
        self._replicas = Replicas(post, objects, self._arenas, self._new_process)
        self.orphans = Orphans(post, objects, self._heir)
        gpus = self._spec.gpus if self._spec else ()
        self.cards = Cards(gpus, lambda reasons: post.head.send(CardsUnavailable(reasons)), program)
        self._devices: NodeDevices | None = None
        self._leases = Leases(self, self._spec or NodeSpec(name, Resources()), post)
        from_others = {FromProcess: lambda message: self._on_request(self._from_afar, message.process, message.payload)}
        self._from_head = Router(
            from_others,
            {
                ForProcess: lambda message: post.forward_to_holder(message.process, message.payload),
                Joined: self._on_joined,
                Shutdown: self._on_leave,
                OpenApp: self._on_open_app,
                CloseApp: lambda message: self._leases.close_app(message.app, partial(self._forget_app, message.app)),
                ActorOver: objects.on_actor_over,
                Located: lambda message: self._peers and self._peers.on_located(message),
                Revocation: lambda message: self._peers and self._peers.revoke(message.serials),
                NodeLost: self._on_node_lost,
            },
            self._leases.head_handlers,
            self._leases.commands.head_handlers,
        )
        self._from_peers = Router(
            from_others,
            {
                ForProcess: lambda message: post.forward(message.process, message.payload),
                Count: lambda message: objects.count(message.holder, message.changes),
                Launching: objects.on_launching,
                Printed: self._on_printed,
                Watch: lambda message: post.on_watch(message, message.id in post.processes or objects.has(message.id)),
                Gone: post.note_gone,
            },
        )
        post.deliver = lambda message: self._from_peers.handlers[type(message)](message)
        # What a process on any node may ask, and then what only one on this node may.
        self._from_afar: Router = Router(
            {Sync: lambda sender, message: None},
            objects.open_handlers,
            self.orphans.open_handlers,
            self._leases.open_handlers,
            self._leases.commands.open_handlers,
        )
        self._from_processes = Router(
            self._from_afar.handlers,
            {
                ForHead: lambda sender, message: post.head.send(FromProcess(sender.process, message.payload)),
                ForAgent: self._on_for_agent,
                LocalDevices: lambda sender, message: self._devices,
                ForProcess: lambda sender, message: post.forward(message.process, message.payload),
            },
            objects.handlers,
            self._replicas.handlers,
            self.orphans.handlers,
            self._leases.handlers,
        )

    def _make_folder(self, parent: bytes | None, cleanup: contextlib.ExitStack) -> str:
        if parent:
            os.makedirs(parent, exist_ok=True)
        within = os.path.abspath(os.fsdecode(parent)) if parent else None
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shoal-", dir=within))
        if self._shared:
            os.chmod(folder, 0o711)
        return folder

    # Starting

    def open_to_nodes(self, credentials: Credentials, bind_host: str, public_host: str, head_host: str) -> None:
        from shoal.agent.bulk import Bulk  # an embedded cluster does without these
        from shoal.agent.peers import Peers
        from shoal.wire import tcp

        self.bind_host, self.public_host, self._head_host = bind_host, public_host, head_host
        self._peers = Peers(self._post, self._from_peers, credentials, head_host)
        self._bulk = Bulk(self._peers, self._arenas)
        self._replicas.pull = self._bulk.pull
        control, bulk = tcp.listen(bind_host), tcp.listen(bind_host)
        serve(control, self._peers.accept)
        serve(bulk, self._bulk.accept)
        self._endpoint = Endpoint(public_host, control.getsockname()[1], bulk.getsockname()[1])

    def join(self, head: Channel) -> None:
        """`joined` then gives the head's reply."""
        self._post.head = Connection(head, self._from_head.notify, partial(self._on_leave, None))
        accounts = None if self._shared else (linux.account(os.geteuid())[0],)
        self._post.head.send(Join(SHOAL_VERSION, self._post.node, self._spec, self._endpoint, accounts))

    def _on_joined(self, message: Joined) -> None:
        self._accounts = message.accounts
        if self._spec and message.task is not None:
            self._devices = NodeDevices(message.task, self.node, self._spec)
        self.cards.watch()
        if self._peers:
            self._peers.revoke(message.revoked)
        if message.heartbeat:
            self._beat(message.heartbeat)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.address)
        serve(listen(self.address), lambda sock: greeted_by(Channel(sock, blocking=False), self._on_greeting))
        os.chmod(self.address, 0o666 if self._shared else 0o600)
        self.joined.set_result(message)

    def _beat(self, interval: float) -> None:
        self._post.head.send(Heartbeat())
        asyncio.get_running_loop().call_later(interval, self._beat, interval)

    def _on_leave(self, reason: Shutdown | None) -> None:
        self._post.head.on_close = lambda: None
        if self.joined.done():
            self.on_leave(reason)
        else:
            self.joined.set_result(reason)

    def _on_node_lost(self, message: NodeLost) -> None:
        if self._peers and self._bulk:
            self._peers.lose(message.node)
            self._bulk.on_node_lost(message.node)

    # Processes

    def _new_process(self, app: bytes) -> bytes:
        return ids.process_id(self._post.node, app, next(self._serials))

    def welcome(self, app: bytes) -> Welcome:
        folder = os.fsencode(self._apps[app].folder)
        return Welcome(self._new_process(app), os.fsencode(self.address), folder, self._head_host)

    def adopt(self, process: bytes, sock: socket.socket) -> None:
        """A worker's holds last until it has exited, since it can read shared memory until then."""
        receive = partial(self._on_request, self._from_processes, process)
        self._post.processes[process] = Connection(Channel(sock, blocking=False), receive)

    def _on_request(self, router: Router, process: bytes, payload: bytes) -> None:
        ticket, message = router.decode_or_refuse(payload)
        if isinstance(message, Refusal):
            self._post.tell(process, message, ticket)
        elif is_about(message, process[ids.USER].__eq__):
            respond(Sender(process, ticket), router.handlers[type(message)], message, self._post.tell)
        else:
            self._post.tell(process, Refusal("AccessError", "That belongs to another user."), ticket)

    def _on_for_agent(self, sender: Sender, message: ForAgent) -> None:
        if message.node in self._post.lost:
            self._post.tell(sender.process, NodeLost(message.node))
        self._post.to_node(message.node, FromProcess(sender.process, message.payload))

    def _on_greeting(self, connection: Connection, payload: bytes) -> None:
        _, greeting = _decode_greeting(payload)
        sock = connection.channel.sock
        user, groups = linux.account(linux.peer_credentials(sock)[1])  # the kernel says who it is
        app = greeting.app or ids.new_app(ids.user_tag(user))
        if refusal := self._refusal(greeting, user):
            with contextlib.suppress(OSError):
                sock.send(encode(refusal))
            return connection.close()
        if isinstance(greeting, ReadLogs):
            return self._apps[app].log.attach(connection)
        local = self._apps.get(app) or self._add_app(app, user)
        welcome = self.welcome(app)
        process = welcome.process
        if greeting.app is None:
            local.driver = process
            self._post.head.send(Introduce(user, groups))
        self._post.processes[process] = connection
        connection.trust(
            partial(self._on_request, self._from_processes, process), partial(self.on_process_gone, process)
        )
        try:
            socket.send_fds(sock, [encode(answer(welcome))], [self._arenas.descriptor(app)])
        except OSError:
            connection.close()

    def _refusal(self, greeting: Hello | ReadLogs, user: str) -> Message | None:
        if isinstance(greeting, Hello) and greeting.version != SHOAL_VERSION:
            text = f"The program has Shoal {greeting.version}, and this machine's agent has {SHOAL_VERSION}."
            return Refusal("ClusterError", text)
        if self._accounts is not None and user not in self._accounts:
            return Refusal("AccessError", f"This node serves only {', '.join(self._accounts) or 'nobody'}, not {user}.")
        if greeting.app is not None and (greeting.app not in self._apps or self._apps[greeting.app].user != user):
            return Refusal("AccessError", f"{user} has no such application here.")
        return None

    def on_process_gone(self, process: bytes) -> None:
        self._post.processes[process].finish()
        del self._post.processes[process]
        self._post.head.send(ProcessGone(process))
        app = process[ids.APP]
        is_driver = app in self._apps and self._apps[app].driver == process
        if is_driver:
            self._arenas.seal(app)  # the program can still read its views, although it holds nothing any more
        self._objects.on_process_gone(process, self.orphans.on_process_gone(process))
        self._post.announce_gone(process)
        if is_driver and app not in self._leases.apps:
            self._forget_app(app)

    def _heir(self, app: bytes) -> bytes | None:
        if app in self._apps and self._apps[app].driver:
            return self._apps[app].driver
        if (workers := self._leases.apps.get(app)) and workers.heir and self._post.may_be_alive(workers.heir):
            return workers.heir
        return next((process for process in self._post.processes if process[ids.APP] == app), None)

    # Applications

    def _add_app(self, app: bytes, user: str) -> LocalApp:
        local = self._apps[app] = LocalApp(user, os.path.join(self._spill_root, app.hex()))
        os.mkdir(local.folder, 0o700)
        with contextlib.suppress(OSError):  # without the account no worker starts, and its lease says so
            if account := Account.of(user):
                account.give(local.folder)
        self._arenas.open(app, os.fsencode(local.folder))
        return local

    def _on_open_app(self, message: OpenApp) -> None:
        app, audience = message.app, message.audience
        local = self._apps.get(app) or self._add_app(app, message.user)
        local.driver = message.driver
        if audience[ids.APP] != app or not self._post.is_local(audience):
            local.log.divert = partial(self._print_elsewhere, audience)
        self._leases.open_app(message, local, self._arenas.descriptor(app))

    def _print_elsewhere(self, audience: bytes, output: Output) -> Connection | None:
        if self._spec and not self._post.is_local(audience):
            output.node = self._spec.name
        self._post.to_node(audience[ids.NODE], Printed(audience, output))
        return self._peers.connection(audience[ids.NODE]) if self._peers else None

    def _on_printed(self, message: Printed) -> None:
        if local := self._apps.get(message.audience[ids.APP]):
            local.log.relay(message.output)

    def _forget_app(self, app: bytes) -> None:
        if local := self._apps.pop(app, None):
            self._replicas.on_app_closed(app)
            self._objects.on_app_closed(app)
            local.remove()
            local.log.close()
            self._post.head.send(AppClosed(app))


def _describe(name: str, options: NodeOptions) -> NodeSpec:
    return hardware.discover(
        name,
        num_cpus=options.num_cpus,
        num_gpus=options.num_gpus,
        memory=options.memory,
        resources=options.resources,
        rack=options.rack,
        partition=options.partition,
        labels=options.labels,
        devices=options.devices,
    )
