"""Nodes that join, drain, go away and are removed."""

from collections.abc import Callable, Iterable

from shoal.model.nodes import NodeSpec
from shoal.model.resources import UNIT
from shoal.scheduler.nodes import Node
from shoal.scheduler.partition import Partition
from shoal.scheduler.records import Demand, Hold, Right
from shoal.scheduler.state import State
from shoal.scheduler.types import Lease


class Roster:
    def __init__(self, state: State, book: Callable[[Demand, float], object]) -> None:
        self._state = state
        self._book = book

    def add(self, spec: NodeSpec, now: float) -> None:
        state = self._state
        old = state.nodes.get(spec.name)
        if old and not old.away:
            raise ValueError(f"There is already a node {spec.name!r}.")
        if spec.resources.gpus != len(spec.gpus) * UNIT:
            raise ValueError(
                f"Node {spec.name!r} offers {spec.resources.gpus / UNIT:g} GPUs but lists {len(spec.gpus)}."
            )
        if old:
            self.remove(old, now)
        if spec.partition not in state.partitions:
            state.partitions[spec.partition] = Partition(spec.partition, state.config)
        node = state.nodes[spec.name] = state.partitions[spec.partition].pool.add(spec)
        node.draining = bool(old and old.draining)
        self._update(node, now)

    def lose(self, node: Node, now: float) -> list[Lease]:
        state = self._state
        if node.away:
            return []
        booked = self._drop(node.holds)
        tenancies = list(node.tenancies.values())
        for tenancy in reversed(tenancies):
            state.release(tenancy, now)
        node.away = True
        self._update(node, now)
        self._book_again(booked, now)
        return [tenancy.lease for tenancy in tenancies]

    def remove(self, node: Node, now: float) -> list[Lease]:
        state = self._state
        leases = self.lose(node, now)
        del state.nodes[node.name]
        node.pool.remove(node)
        state.removals += 1
        state.outdate(now)
        return leases

    def set_draining(self, node: Node, draining: bool, now: float) -> None:
        if node.draining == draining:
            return
        node.draining = draining
        booked = self._drop(node.holds)
        for tenancy in node.tenancies.values() if draining else ():
            if tenancy.yields:
                self._state.ask_back(tenancy, now)
        self._update(node, now)
        self._book_again(booked, now)

    def bar_cards(self, node: Node, places: Iterable[int], now: float) -> None:
        barred = frozenset(places)
        if unknown := barred.difference(range(len(node.spec.gpus))):
            raise ValueError(f"Node {node.name!r} has {len(node.spec.gpus)} GPUs, and none at place {min(unknown)}.")
        if barred == node.idle.barred:
            return
        booked = self._drop(hold for hold in node.holds if barred.intersection(hold.spot.cards))
        node.idle.barred = node.free.barred = barred
        node.pool.changed.add(node)
        node.pool.freed[node] = None
        self._state.stirred = True
        self._book_again(booked, now)

    def on_release(self, node: Node, now: float) -> None:
        if node.draining and not node.tenancies:
            self._update(node, now)

    def _update(self, node: Node, now: float) -> None:
        """A drained node leaves the capacity that queues share, or their guarantees would add up to too much."""
        is_open = not (node.away or node.draining)
        node.pool.set_standing(node, is_open=is_open, present=is_open or bool(node.tenancies))
        self._state.outdate(now)

    def _drop(self, holds: Iterable[Hold]) -> list[Demand]:
        """Drop the claims of these holds, and give the demands that lose a booking."""
        claims = list(dict.fromkeys(hold.claim for hold in holds))
        for claim in claims:
            self._state.drop(claim)
        return [claim.entry.demand for claim in claims if claim.right is Right.BOOKING]

    def _book_again(self, demands: list[Demand], now: float) -> None:
        for demand in demands:
            self._book(demand, now)
