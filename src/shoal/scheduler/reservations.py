"""Keeping small requests from starving a large one that is ahead of them."""

import math

from shoal.scheduler.limits import Limit, excess, in_use_or_promised
from shoal.scheduler.pacing import Budget
from shoal.scheduler.records import Claim, Entry, Right
from shoal.scheduler.rights import Reservation
from shoal.scheduler.shares import QueueShare
from shoal.scheduler.state import State
from shoal.scheduler.types import Kind

# An actor may never end, or only once work that a reservation keeps out has run. So a reservation that waits for one
# lapses for a moment after this many seconds, and again after twice as many each time.
FIRST_LAPSE = 10.0


class Reserver:
    def __init__(self, state: State) -> None:
        self._state = state
        self._budget = Budget()

    def protect_those_ahead(self, entry: Entry, now: float) -> bool:
        """Before `entry` is granted, reserve for the first request of each leaf that it overtakes. Tells if any did."""
        partition = entry.partition
        if entry.shape.key.yields or not entry.shape.need or partition.host:
            return False  # tasks and opportunistic work give their room back when asked, so they starve nobody
        if not (partition.shapes.blocked or any(queue.parked for queue in entry.seat.leaf.queues)):
            return False
        # Each reservation leaves room idle, so only a few are in force at once.
        most = 4 + len(partition.pool.nodes) // 100
        if len(partition.reservations) >= most or not self._budget.is_open(now):
            return False
        before = len(partition.reservations)
        for leaf in partition.root.leaves():
            self._budget.spend(8)
            first = self._first_elsewhere(leaf, entry) if leaf.reservations else next(leaf.seats()).heads()[0]
            if first and first.demand is not entry.demand:
                self.reserve(first, now)
            if leaf is entry.seat.leaf or len(partition.reservations) >= most:
                break
        return len(partition.reservations) > before

    def _first_elsewhere(self, leaf: QueueShare, entry: Entry) -> Entry | None:
        """The leaf's first request that `entry` overtakes on nodes which its reservations have no use for."""
        elsewhere, held = entry.shape.nodes, 0
        for claim in leaf.reservations:
            elsewhere &= ~claim.entry.shape.nodes
            held |= sum({hold.spot.node.bit for hold in claim.holds})
        if not (elsewhere and held):
            return None
        shapes = entry.partition.shapes
        self._budget.spend(shapes.blocked.bit_count() // 2)
        wanted = shapes.blocked_on(elsewhere, held)
        return leaf.first(wanted | entry.shape.bit if leaf is entry.seat.leaf else wanted) if wanted else None

    def reserve(self, entry: Entry, now: float) -> None:
        state, demand = self._state, entry.demand
        if demand.claims or demand.widening or entry.shape.key.guest or now < demand.lapsed_until:
            return
        claim: Claim | None
        if over := excess(entry, entry.shape.need, in_use_or_promised(entry)):
            if over.limit is not Limit.MAXIMUM:
                return
            if entry.shape.need[over.resource] > over.allowed or not entry.shape.nodes & entry.partition.pool.open:
                return  # it waits for nodes to come back
            claim = Claim(entry, Right.RESERVATION, [], [])
            awaited = [other for shelf in entry.partition.others for other in shelf if over.share in other.seat.charged]
            self._budget.spend(sum(map(len, entry.partition.others)) // 8)
        else:
            planner = Reservation(state, entry, now)
            claim = planner.plan()
            self._budget.spend(planner.steps)
            if claim is None:
                return
            awaited, claim.victims = claim.victims, []
            claim.starts = max((other.ends for other in awaited if not other.yields), default=math.inf)
            for part, hold in zip(entry.shape.parts, claim.holds, strict=True):
                node = hold.spot.node
                for other in [other for other in awaited if other.spot.node is node]:
                    without = node.empty.copy()
                    without.add(other.spot, -1)
                    # Room that is sure to come need not be kept from others now.
                    sure = other.ends <= claim.starts < math.inf or not node.fit(without, part)
                    if sure and not any(other in earlier.awaited for earlier in claim.holds):
                        hold.awaited.append(other)
        claim.turn = (Right.RESERVATION, next(state.arrivals))
        state.hold(claim)
        if any(other.lease.request.kind is Kind.ACTOR and other.ends == math.inf for other in awaited):
            state.reviews.set(claim, now + FIRST_LAPSE * 2**demand.lapses)
