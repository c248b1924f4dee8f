"""Task leases: how many each process wants of each kind, and who holds which."""

from dataclasses import dataclass, field

from shoal.head.cluster import Cluster
from shoal.head.lending import Lending
from shoal.model import ids
from shoal.model.errors import InfeasibleError
from shoal.model.messages import ForProcess, FromProcess
from shoal.model.messages.leases import (
    Affinity,
    Blocked,
    Cause,
    Denied,
    Ended,
    Ending,
    GiveBack,
    Kill,
    LeaseEnded,
    LeaseStarted,
    Need,
    Release,
    Revoke,
    StopLease,
    Want,
)
from shoal.scheduler import Kind, Lease, Request
from shoal.wire.codec import Sender, encode

_ALL_STARTED = 2**62  # nobody can say any more how far a lost worker got


@dataclass(eq=False)
class Pool:
    """Also the id of its request."""

    holder: bytes
    need: Need
    # Granted and not yet released by the holder, even if they have ended. The holder counts the same leases,
    # so a `Want` that crosses a grant or an ending still asks for the right number.
    held: set[int] = field(default_factory=set)
    submitted: bool = False


class Pools:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._rooms = cluster.rooms
        self.by_holder: dict[bytes, dict[Need, Pool]] = {}
        self._pool_of: dict[int, Pool] = {}  # by held lease
        self.workers: dict[int, bytes] = {}  # by running lease
        self.lending = Lending(cluster)
        self._released: dict[int, bytes] = {}  # the holder of each lease that has been released and has yet to end
        self.handlers = {
            Want: self._on_want,
            Release: self._on_release,
            Blocked: self._on_blocked,
            Revoke: self._pass_on,
            Kill: self._pass_on,
        }
        cluster.owners[Pool] = self

    def _on_want(self, sender: Sender, message: Want) -> None:
        pools = self.by_holder.setdefault(sender.process, {})
        pool = pools.get(message.need) or pools.setdefault(message.need, Pool(sender.process, message.need))
        count = max(0, message.total - len(pool.held))
        if pool.submitted:
            self._rooms.set_count(pool, count, self._cluster.now)
        elif count:
            try:
                self._cluster.submit(pool, sender.process, pool.need, Kind.TASK, message.title, count)
                pool.submitted = True
            except InfeasibleError as error:
                self._cluster.tell(pool.holder, Denied(pool.need, str(error)))
        if not pool.held and not (count and pool.submitted):
            self._rooms.withdraw(pool)
            del pools[pool.need]

    def _on_release(self, sender: Sender, message: Release) -> None:
        pool = self._pool_of.get(message.lease)
        if pool and pool.holder == sender.process:
            pool.held.remove(message.lease)
            del self._pool_of[message.lease]
            if message.lease in self._rooms.leases:
                self._released[message.lease] = sender.process

    def _on_blocked(self, sender: Sender, message: Blocked) -> None:
        if self.workers.get(message.lease) != sender.process:
            return
        if message.blocked:
            self.lending.block(self._rooms.leases[message.lease], for_children=message.for_children)
        else:
            self.lending.unblock(message.lease)

    def _pass_on(self, sender: Sender, message: Revoke | Kill) -> None:
        if lease := self._rooms.leases.get(message.lease):
            self._cluster.tell_agent(lease, FromProcess(sender.process, encode(message)))

    def leaving(self) -> list[Lease]:
        """Those outside placement groups that have been released and are about to end."""
        leases = self._cluster.scheduler.leases
        return [leases[id] for id in self.workers if id in leases and id not in self._pool_of]

    def on_grant(self, lease: Lease) -> None:
        pool = lease.request.id
        assert isinstance(pool, Pool)
        pool.held.add(lease.id)
        self._pool_of[lease.id] = pool
        self._cluster.start(lease, pool.need, holder=pool.holder)

    def on_ask_back(self, lease: Lease, when_idle: bool) -> None:
        if pool := self._pool_of.get(lease.id):
            self._cluster.tell_agent(lease, ForProcess(pool.holder, encode(GiveBack(lease.id, when_idle))))

    def on_warn(self, lease: Lease, deadline: float) -> None:
        self.on_ask_back(lease, when_idle=False)

    def on_evict(self, lease: Lease, ending: Ending) -> None:
        self._cluster.tell_agent(lease, StopLease(lease.id, ending))

    def on_give_up(self, request: Request, reason: str) -> None:
        pool = request.id
        assert isinstance(pool, Pool)
        pool.submitted = False
        self._cluster.tell(pool.holder, Denied(pool.need, reason))

    def on_started(self, lease: Lease, message: LeaseStarted) -> None:
        self.workers[lease.id] = message.worker

    def on_ended(self, lease: Lease, message: LeaseEnded) -> None:
        self.workers.pop(lease.id, None)
        self.lending.unblock(lease.id)
        self._released.pop(lease.id, None)
        if message.ending.cause is Cause.NODE_LOST and (pool := self._pool_of.get(lease.id)):
            self._cluster.tell(pool.holder, Ended(lease.id, _ALL_STARTED, message.ending))

    def on_node_lost(self, node: bytes) -> None:
        for pools in self.by_holder.values():
            for pool in pools.values():
                if pool.submitted and pool.need.affinity == Affinity(node, "hard"):
                    self._rooms.withdraw(pool)
                    pool.submitted = False
                    self._cluster.tell(pool.holder, Denied(pool.need, f"The task's node, {node.hex()}, was lost."))

    def on_process_gone(self, process: bytes) -> None:
        for pool in self.by_holder.pop(process, {}).values():
            self._rooms.withdraw(pool)
            for id in pool.held:
                del self._pool_of[id]
                if lease := self._rooms.leases.get(id):
                    self._cluster.tell_agent(lease, StopLease(id, Ending(Cause.KILLED, "lost its caller")))
        # A worker learns of a release when its link closes, but a link from another node may never have opened.
        for id, holder in self._released.items():
            if holder == process and (lease := self._rooms.leases.get(id)):
                self._cluster.tell_agent(lease, StopLease(id, Ending(Cause.RELEASED), gently=True, if_unused=True))

    def on_app_closed(self, app: bytes) -> None:
        for process in [process for process in self.by_holder if process[ids.APP] == app]:
            self.on_process_gone(process)
