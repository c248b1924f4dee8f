"""Applications beginning and ending."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from shoal.head.cluster import App, Cluster
from shoal.model import ids
from shoal.model.errors import AccessError, ShoalError
from shoal.model.messages.cluster import Admitted, AppClosed, CloseApp, Register
from shoal.wire.codec import Sender


class Apps:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._closing: dict[bytes, App] = {}
        self._due: list[bytes] = []
        self.handlers = {Register: self._on_register}

    def _on_register(self, sender: Sender, message: Register) -> Admitted:
        process, cluster = sender.process, self._cluster
        person = cluster.users[process[ids.USER]]
        app = App(person.user, person.groups, "", message.priority, message.program, process, process)
        self._admit(process[ids.APP], app, message.queue)
        cluster.open_app(process[ids.APP], process[ids.NODE])
        return Admitted(app.queue, cluster.credentials(process[ids.USER], cluster.members[process[ids.NODE]].serial))

    def _admit(self, id: bytes, app: App, queue: str | None) -> None:
        cluster = self._cluster
        if id in cluster.apps or id in self._closing:
            raise AccessError("This application has already begun.")
        app.queue = cluster.scheduler.add_application(id.hex(), app.user, app.groups, queue, app.priority, cluster.now)
        cluster.apps[id] = app

    @contextlib.contextmanager
    def home_of(self, id: bytes, creator: Sender) -> Iterator[None]:
        """Around the making of an actor or a group. A detached one is its own application, in its creator's queue."""
        if id[ids.USER] != creator.process[ids.USER]:
            raise AccessError("A program can make only its own user's actors and placement groups.")
        app = id[ids.APP]
        if app != creator.process[ids.APP]:
            parent = self._cluster.apps[creator.process[ids.APP]]
            self._admit(app, replace(parent, driver=None, nodes=set(), heir=None), parent.queue)
        try:
            yield
        except ShoalError:
            if app != creator.process[ids.APP]:
                self.close(app)
            raise

    def close_soon(self, id: bytes) -> None:
        """For an owner, which closing would call back into."""
        self._due.append(id)

    def tick(self) -> None:
        while self._due:
            self.close(self._due.pop())

    def close(self, id: bytes) -> None:
        cluster = self._cluster
        if app := cluster.apps.pop(id, None):
            self._closing[id] = app
            home = {app.driver[ids.NODE]} if app.driver else set()
            cluster.outbox += [(node, CloseApp(id)) for node in app.nodes - home]
            for owner in cluster.owners.values():
                owner.on_app_closed(id)
            cluster.scheduler.remove_application(id.hex(), cluster.now)
            cluster.rooms.forget_app(id.hex(), cluster.now)
            self._close_last(id)

    def _close_last(self, id: bytes) -> None:
        """The program's own node goes last, so that what was printed elsewhere still reaches the program."""
        app = self._closing[id]
        if app.nodes <= ({app.driver[ids.NODE]} if app.driver else set()):
            self._cluster.outbox += [(node, CloseApp(id)) for node in app.nodes]
            del self._closing[id]

    def on_closed(self, node: bytes, message: AppClosed) -> None:
        if app := self._closing.get(message.app):
            app.nodes.discard(node)
            self._close_last(message.app)

    def on_node_lost(self, node: bytes) -> None:
        for app in self._cluster.apps.values():
            app.nodes.discard(node)
        for id in list(self._closing):
            self.on_closed(node, AppClosed(id))

    def on_process_gone(self, process: bytes) -> None:
        for owner in self._cluster.owners.values():
            owner.on_process_gone(process)
        app = self._cluster.apps.get(process[ids.APP])
        if app and app.driver == process:
            self.close(process[ids.APP])
