"""Keeps actors alive, from an opaque launch record and a restart policy."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from shoal.head.apps import Apps
from shoal.head.cluster import Cluster
from shoal.model import ids
from shoal.model.errors import InfeasibleError, NameTakenError, ShoalError
from shoal.model.messages.actors import (
    ActorDown,
    ActorInfo,
    ActorOver,
    ActorUp,
    CreateActor,
    FindActor,
    KillActor,
    ReadyActor,
    WatchActor,
)
from shoal.model.messages.leases import Affinity, Cause, Ending, LeaseEnded, LeaseStarted, StopLease, WarnLease
from shoal.scheduler import Kind, Lease, Request
from shoal.wire.codec import LATER, Sender, answer, respond

_UNKNOWN = Ending(Cause.FINISHED, "has ended")
_UNUSED = Ending(Cause.FINISHED, "ended with its last handle")


@dataclass(eq=False)
class Actor:
    """Also the id of its request."""

    spec: CreateActor
    restarts_left: int  # negative for no limit
    lease: Lease | None = None
    up: ActorUp | None = None
    death: ActorDown | None = None  # set once it will never run again
    doomed: bool = False  # its present life is its last
    unused: bool = False
    watchers: set[bytes] = field(default_factory=set)
    killers: list[Sender] = field(default_factory=list)  # who wait for its lease to end

    @property
    def id(self) -> bytes:
        return self.spec.launch.actor


def _name_key(process: bytes, namespace: str, name: str | None) -> tuple[bytes, str, str | None]:
    return process[ids.USER], namespace, name


class Actors:
    def __init__(self, cluster: Cluster, apps: Apps) -> None:
        self._cluster = cluster
        self._apps = apps
        self._rooms = cluster.rooms
        self.by_id: dict[bytes, Actor] = {}  # the dead too, while a handle can still ask about them
        self._by_name: dict[tuple[bytes, str, str | None], Actor] = {}
        self._unready: set[Actor] = set()
        self._stopping: set[Actor] = set()
        self._postponed: list[tuple[Sender, CreateActor]] = []  # bookings that may fit once those have stopped
        self._watching: dict[bytes, set[Actor]] = {}  # by process
        self.handlers = {
            CreateActor: self._on_create,
            ReadyActor: self._on_ready,
            FindActor: self._on_find,
            KillActor: self._on_kill,
            WatchActor: self._on_watch,
        }
        cluster.owners[Actor] = self

    def _find(self, sender: Sender, id: bytes) -> Actor | None:
        return self.by_id.get(id) if id[ids.USER] == sender.process[ids.USER] else None

    def _on_create(self, sender: Sender, spec: CreateActor) -> object:
        actor = Actor(spec, spec.max_restarts)
        key = _name_key(sender.process, spec.namespace, spec.name)
        try:
            if key in self._by_name or actor.id in self.by_id:
                raise NameTakenError(f"The name {spec.name!r} is taken in the namespace {spec.namespace!r}.")
            count = None if spec.booked else int(spec.ready)
            with self._apps.home_of(actor.id, sender):
                self._cluster.submit(actor, actor.id, spec.need, Kind.ACTOR, spec.launch.title, count)
        except ShoalError as error:
            if isinstance(error, InfeasibleError) and spec.booked and self._stopping:
                self._postponed.append((sender, spec))
                return LATER
            if actor.id[ids.PROCESS] == sender.process:
                self._cluster.outbox.append((actor.id[ids.NODE], ActorOver(actor.id)))
            raise
        self.by_id[actor.id] = actor
        if spec.name is not None:
            self._by_name[key] = actor
        if count == 0:
            self._unready.add(actor)
        return None

    def _on_ready(self, sender: Sender, message: ReadyActor) -> None:
        if actor := self._find(sender, message.actor):
            self._make_ready(actor)

    def _make_ready(self, actor: Actor) -> None:
        if actor in self._unready:
            self._unready.remove(actor)
            self._rooms.set_count(actor, 1, self._cluster.now)

    def _on_find(self, sender: Sender, message: FindActor) -> ActorInfo | None:
        actor = self._by_name.get(_name_key(sender.process, message.namespace, message.name))
        return ActorInfo(actor.id, actor.spec.interface) if actor else None

    def _on_watch(self, sender: Sender, message: WatchActor) -> None:
        actor = self._find(sender, message.actor)
        if actor is None or actor.death:
            death = actor.death if actor else None
            self._cluster.tell(sender.process, death or ActorDown(message.actor, _UNKNOWN, final=True, used=False))
            return
        actor.watchers.add(sender.process)
        self._watching.setdefault(sender.process, set()).add(actor)
        if actor.up:
            self._cluster.tell(sender.process, actor.up)

    def _on_kill(self, sender: Sender, message: KillActor) -> object:
        actor = self._find(sender, message.actor)
        if actor is None or actor.death or (message.restart and actor.restarts_left and not actor.lease):
            return None
        self._stop(actor, Ending(Cause.KILLED, "was killed by shoal.kill()"), final=not message.restart)
        if not actor.lease or not sender.ticket:
            return None
        actor.killers.append(sender)
        return LATER

    def on_unused(self, id: bytes) -> None:
        if actor := self.by_id.get(id):
            actor.unused = True
            if actor.death:
                del self.by_id[id]
            else:
                self._stop(actor, _UNUSED, final=True, gently=True)

    def _stop(self, actor: Actor, ending: Ending, *, final: bool, gently: bool = False) -> None:
        if final:
            actor.doomed = True
            self._free_name(actor)
        if actor.lease:
            self._stopping.add(actor)
            self._rooms.expect_release(actor.lease.id)
            self._cluster.tell_agent(actor.lease, StopLease(actor.lease.id, ending, gently))
        else:
            self._bury(actor, ending, used=False)

    def _free_name(self, actor: Actor) -> None:
        key = _name_key(actor.id, actor.spec.namespace, actor.spec.name)
        if self._by_name.get(key) is actor:
            del self._by_name[key]

    def _bury(self, actor: Actor, ending: Ending, used: bool) -> None:
        actor.death = ActorDown(actor.id, ending, final=True, used=used)
        actor.spec.launch.record = b""
        self._rooms.withdraw(actor)
        self._unready.discard(actor)
        self._free_name(actor)
        self._announce(actor, actor.death)
        for watcher in actor.watchers:
            self._watching[watcher].remove(actor)
        actor.watchers.clear()
        self._cluster.outbox.append((actor.id[ids.NODE], ActorOver(actor.id)))
        if actor.spec.detached:
            self._apps.close_soon(actor.id[ids.APP])
        if actor.unused:
            del self.by_id[actor.id]

    def _announce(self, actor: Actor, news: ActorUp | ActorDown) -> None:
        for watcher in actor.watchers:
            self._cluster.tell(watcher, news)

    def on_grant(self, lease: Lease) -> None:
        actor = _actor(lease.request)
        actor.lease = lease
        launch = replace(actor.spec.launch, last=not actor.restarts_left)
        self._cluster.start(lease, actor.spec.need, actor=launch)

    def on_warn(self, lease: Lease, deadline: float) -> None:
        self._cluster.tell_agent(lease, WarnLease(lease.id, deadline - self._cluster.now))

    def on_evict(self, lease: Lease, ending: Ending) -> None:
        self._cluster.tell_agent(lease, StopLease(lease.id, ending))

    def on_give_up(self, request: Request, reason: str) -> None:
        if not _actor(request).death:
            self._stop(_actor(request), Ending(Cause.KILLED, f"has no room. {reason.rstrip('.')}"), final=True)

    def on_node_lost(self, node: bytes) -> None:
        for actor in list(self.by_id.values()):
            if actor.death:
                continue
            if actor.id[ids.NODE] == node and not (actor.spec.booked or actor.spec.detached):
                text = f"was made on node {node.hex()}, which counted its handles and was lost"
                self._stop(actor, Ending(Cause.NODE_LOST, text), final=True)
            elif actor.spec.need.affinity == Affinity(node, "hard"):
                self._stop(actor, Ending(Cause.NODE_LOST, f"must run on node {node.hex()}, which was lost"), final=True)

    def on_started(self, lease: Lease, message: LeaseStarted) -> None:
        actor = _actor(lease.request)
        actor.up = ActorUp(actor.id, message.worker, message.address)
        if actor.spec.detached and (app := self._cluster.apps.get(actor.id[ids.APP])):
            app.heir = message.worker
        self._announce(actor, actor.up)

    def on_ended(self, lease: Lease, message: LeaseEnded) -> None:
        actor, ending = _actor(lease.request), message.ending
        actor.lease = actor.up = None
        if ending.cause is Cause.CARD_TAKEN and not actor.doomed:
            self._restart(actor, preempted=False)
        elif actor.doomed or not actor.restarts_left or ending.cause in (Cause.FINISHED, Cause.NO_WORKER):
            self._bury(actor, ending, message.used)
        else:
            if ending.cause is not Cause.PREEMPTED:
                actor.restarts_left -= 1
            actor.spec.launch.restarts += 1
            self._announce(actor, ActorDown(actor.id, ending, final=False, used=message.used))
            self._restart(actor, preempted=ending.cause is Cause.PREEMPTED)
        while actor.killers:
            killer = actor.killers.pop()
            self._cluster.tell(killer.process, answer(None), killer.ticket)
        self._stopping.discard(actor)
        postponed, self._postponed = self._postponed, []
        for sender, spec in postponed:
            if sender.process[ids.APP] in self._cluster.apps:
                respond(sender, self._on_create, spec, self._cluster.tell)

    def _restart(self, actor: Actor, *, preempted: bool) -> None:
        if not (preempted and actor.spec.booked):
            return self._rooms.set_count(actor, 1, self._cluster.now)
        # Booking again would take back the room that it was evicted from.
        self._rooms.withdraw(actor)
        try:
            self._cluster.submit(actor, actor.id, actor.spec.need, Kind.ACTOR, actor.spec.launch.title, 1)
        except InfeasibleError as error:
            self._bury(actor, Ending(Cause.PREEMPTED, f"could not restart. {error}"), used=False)

    def on_process_gone(self, process: bytes) -> None:
        for actor in self._watching.pop(process, ()):
            actor.watchers.remove(process)
        # Nobody is left to say when their arguments are ready, so their workers wait for those.
        for actor in [actor for actor in self._unready if actor.id[ids.PROCESS] == process]:
            self._make_ready(actor)

    def on_app_closed(self, app: bytes) -> None:
        for id in [id for id in self.by_id if id[ids.APP] == app]:
            self.on_unused(id)


def _actor(request: Request) -> Actor:
    assert isinstance(request.id, Actor)
    return request.id
