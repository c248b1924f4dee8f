"""All of a process's pools, and the news of their leases."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from shoal.model import ids
from shoal.model.messages.leases import (
    ALL_STARTED,
    Cause,
    Denied,
    Ended,
    Ending,
    GiveBack,
    Granted,
    Need,
    Release,
    Revoked,
    StillHeld,
)
from shoal.runtime.calls import Calls
from shoal.runtime.lease import Lease
from shoal.runtime.pool import Pool

_UNTIL_HEAD_IS_BACK = 1e6  # no other lease could be had


class Pools:
    """Passes what the services say about leases to the pool that holds each."""

    def __init__(self, calls: Calls, linger: float) -> None:
        self.calls = calls
        self._linger = linger
        self.linger = linger if calls.session.head_away_since is None else _UNTIL_HEAD_IS_BACK  # of an idle lease
        calls.session.on_head_away.append(self._on_head_away)
        calls.session.watch_nodes(self._on_node_lost)
        self.leases: dict[int, Lease] = {}
        self.on_demand: Callable[[], None] = lambda: None
        self.on_release: Callable[[], None] = lambda: None
        calls.session.listen(
            {
                Granted: self._on_granted,
                Denied: lambda message: self._pool(message.need).on_denied(message.reason),
                GiveBack: self._on_give_back,
                Revoked: self._on_revoked,
                Ended: self._on_ended,
            }
        )

    def all(self) -> list[Pool]:
        return [route for route in self.calls.routes.values() if isinstance(route, Pool)]

    def release_idle(self) -> None:
        for pool in self.all():
            pool.release_idle(monotonic())

    def _pool(self, need: Need) -> Pool:
        pool = self.calls.route(need)
        assert isinstance(pool, Pool)
        return pool

    def _on_head_away(self, away: bool) -> None:
        self.linger = _UNTIL_HEAD_IS_BACK if away else self._linger
        if not away:
            self.calls.session.tell_head(StillHeld(list(self.leases)))
            for pool in self.all():
                pool.ask()

    def _on_node_lost(self, node: bytes) -> None:
        """For the leases whose grant the news overtook, or that a restarted head no longer knew."""
        ending = Ending(Cause.NODE_LOST, f"was on node {node.hex()}, which was lost")
        for id in [id for id, lease in self.leases.items() if lease.link.worker[ids.NODE] == node]:
            self._on_ended(Ended(id, ALL_STARTED, ending))

    def _on_granted(self, message: Granted) -> None:
        pool = self._pool(message.need)
        lease = self.leases[message.lease] = Lease(pool, message)
        pool.on_granted(lease)

    def _on_give_back(self, message: GiveBack) -> None:
        if lease := self.leases.get(message.lease):
            lease.pool.give_back(lease, message.when_idle)

    def _on_revoked(self, message: Revoked) -> None:
        if lease := self.leases.get(message.lease):
            lease.pool.on_revoked(lease, message.reached)

    def _on_ended(self, message: Ended) -> None:
        if lease := self.leases.get(message.lease):
            lease.pool.on_ended(lease, message)
        elif message.ending.cause in (Cause.NODE_LOST, Cause.CARD_TAKEN):  # before its grant got here
            self.calls.session.tell_head(Release(message.lease))
            for pool in self.all():
                pool.ask()
