"""Copies of blobs from other nodes and applications. Each is made once, and kept for as long as its original exists."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from shoal.agent.objects import Objects
from shoal.agent.post import Post
from shoal.model import ids
from shoal.model.messages import Refusal
from shoal.model.messages.objects import Localize, Replica
from shoal.store.arenas import Arenas, Extent, is_disk_full
from shoal.wire.codec import LATER, Sender, answer

Done = Callable[[BaseException | None], None]
Pull = Callable[[bytes, Extent, Done], None]


@dataclass
class _Copy:
    replica: Replica
    waiters: list[Sender] | None = field(default_factory=list)  # None once it is whole
    wanted: bool = True  # whether the original still exists


class Replicas:
    def __init__(self, post: Post, objects: Objects, arenas: Arenas, new_process: Callable[[bytes], bytes]) -> None:
        self._post = post
        self._objects = objects
        self._arenas = arenas
        self._new_process = new_process
        self._copies: dict[bytes, dict[bytes, _Copy]] = {}  # by original, then by application
        self.pull: Pull = lambda blob, target, done: done(FileNotFoundError())  # from another node
        self.handlers = {Localize: self._on_localize}
        post.on_gone.append(self._on_gone)

    def _on_localize(self, sender: Sender, message: Localize) -> object:
        blob, app = message.object, sender.process[ids.APP]
        copy = self._copies.get(blob, {}).get(app)
        if copy and copy.waiters is None:
            self._objects.hold(sender.process, [copy.replica.object])
            return copy.replica
        if copy and copy.waiters is not None:
            copy.waiters.append(sender)
            return LATER
        id = ids.object_id(self._new_process(app), 0)
        self._objects.ledger.declare(id, id[ids.CALL])
        copy = _Copy(Replica(id, self._arenas.allocate(id, message.size)), [sender])
        self._copies.setdefault(blob, {})[app] = copy
        done = partial(self._on_done, blob, app, copy)
        try:
            target = self._arenas.open_blob(id, message.size, create=True)
        except OSError as error:
            done(error)
        else:
            self._post.watch(blob)
            (self._copy_here if self._post.is_local(blob) else self.pull)(blob, target, partial(_close, target, done))
        return LATER

    def _copy_here(self, blob: bytes, target: Extent, done: Done) -> None:
        def copy() -> None:
            with source:
                target.write(source.read())

        try:
            source = self._arenas.open_blob(blob, target.size)
        except OSError as error:
            return done(error)
        in_thread(copy, done)

    def _on_done(self, blob: bytes, app: bytes, copy: _Copy, error: BaseException | None) -> None:
        waiters, copy.waiters = copy.waiters or [], None
        for waiter in waiters:
            if error is None:
                self._objects.hold(waiter.process, [copy.replica.object])
            self._post.tell(waiter.process, _refusal(error) if error else answer(copy.replica), waiter.ticket)
        if error or not copy.wanted:
            self._drop(blob, app)

    def _on_gone(self, id: bytes, with_node: bool) -> None:
        for app, copy in list(self._copies.get(id, {}).items()):
            copy.wanted = with_node  # then it may be the only copy left, so it lasts as long as the application
            if copy.waiters is None and not copy.wanted:
                self._drop(id, app)

    def on_app_closed(self, app: bytes) -> None:
        for blob in list(self._copies):
            self._drop(blob, app)

    def _drop(self, blob: bytes, app: bytes) -> None:
        if copy := self._copies.get(blob, {}).pop(app, None):
            self._objects.ledger.drop_holder(copy.replica.object[ids.CALL])
            if not self._copies[blob]:
                del self._copies[blob]


def _close(target: Extent, done: Done, error: BaseException | None) -> None:
    os.close(target.fd)
    done(error)


def _refusal(error: BaseException) -> Refusal:
    if isinstance(error, FileNotFoundError):
        return Refusal("ObjectLostError", "The value is gone, with the node or the application that made it.")
    if is_disk_full(error):
        return Refusal("OutOfDiskError", "The value fits neither in this node's shared memory nor on its disk.")
    return Refusal("ObjectLostError", f"The value could not be fetched from the node that has it: {error}.")


def in_thread(work: Callable[[], None], done: Done) -> None:
    asyncio.get_running_loop().run_in_executor(None, work).add_done_callback(lambda future: done(future.exception()))
