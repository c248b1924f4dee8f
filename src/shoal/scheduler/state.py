"""The scheduler's state, and the few changes to it from which every decision is made up."""

import math
from bisect import insort
from collections.abc import Hashable
from itertools import count

from shoal.model.config import Config
from shoal.model.placement import Placement
from shoal.model.resources import Resources
from shoal.scheduler.admission import Admission
from shoal.scheduler.amounts import CPU, GPU, add, plus, with_cpus
from shoal.scheduler.entries import entries_for
from shoal.scheduler.forecast import Forecast
from shoal.scheduler.nodes import Node, Spot
from shoal.scheduler.pacing import Timers
from shoal.scheduler.partition import Partition
from shoal.scheduler.records import Claim, Demand, Entry, Hold, Right, Tenancy
from shoal.scheduler.sublet import Sublets
from shoal.scheduler.types import Action, AskBack, Evict, Grant, Lease


class State:
    def __init__(self, config: Config, first_lease_id: int) -> None:
        self.config = config
        self.admission = Admission(config)
        self.partitions = {"": Partition("", config)}
        self.nodes: dict[str, Node] = {}
        self.removals = 0  # of nodes, so far
        self.reaches: dict[Placement, list[Placement]] = {}  # answers of `reaches_of`
        self.demands: dict[Hashable, Demand] = {}
        self.leases: dict[int, Lease] = {}
        self.tenancies: dict[int, Tenancy] = {}
        self.sublets = Sublets()
        self.claims: dict[Claim, None] = {}
        # By `Right`. Each counts the claims of that right and the stronger ones.
        self.forecasts = (Forecast(), Forecast(), Forecast())
        self.lease_ids = count(first_lease_id)
        self.arrivals = count()

        self.time_limits: Timers[Tenancy] = Timers()
        self.give_ups: Timers[Demand] = Timers()
        self.fall_backs: Timers[Demand] = Timers()
        self.reviews: Timers[Claim] = Timers()

        # Work for the next pass.
        self.actions: list[Action] = []
        self.outdated = False  # nodes or the configuration have changed
        self.outdated_at = 0.0
        self.stirred = False  # something has happened that may let a request make a claim
        self.ripe: dict[Claim, None] = {}  # may be ready, although no node has gained room
        self.hopeless: dict[Demand, None] = {}  # made impossible by the removal of a node
        self.newcomers: list[Entry] = []  # have started to wait
        self.new_tasks: list[Tenancy] = []  # task leases that are new or newly charged
        self.cached: dict[Tenancy, None] = {}  # task leases that may be kept while idle

    def outdate(self, now: float) -> None:
        self.outdated, self.outdated_at = True, now

    def refresh(self, now: float) -> None:
        """Work out all guarantees and shapes anew. It is put off, so that many nodes can join for the price of one."""
        self.outdated = False
        self.reaches.clear()
        waiting = [demand for demand in self.demands.values() if demand.count]
        for demand in waiting:
            self._leave_lines(demand)
        for partition in self.partitions.values():
            partition.configure(self.config)
        for app in self.admission.apps.values():
            for seat in app.seats.values():
                seat.configure()
        for demand in waiting:
            self.enrol(demand, now)
        for claim in list(self.claims):
            old = claim.entry
            alike = [
                entry
                for entry in old.demand.entries
                if entry.seat is old.seat and entry.shape.key.outlives(old.shape.key)
            ]
            if alike and alike[0].shape.need == old.shape.need and claim.right is not Right.RESERVATION:
                claim.entry = alike[0]
                self.reviews.set(claim, now)
            else:
                self.drop(claim)

    # Requests

    def want(self, demand: Demand, wanted: int, now: float, entries: list[Entry] | None = None) -> None:
        before, demand.count = demand.count, wanted
        while len(demand.claims) > wanted:
            self.drop(demand.claims[-1])
        if not wanted:
            self._leave_lines(demand)
            if demand.request.max_wait is not None:
                self.give_ups.cancel(demand)
            demand.reach = demand.lapses = 0
        elif not before:
            demand.arrival = next(self.arrivals)
            demand.since = demand.bare_since = now
            self._restart_patience(demand, now)
            self.enrol(demand, now, entries)
        elif wanted > before == len(demand.claims):
            self.stirred = True

    def _restart_patience(self, demand: Demand, now: float) -> None:
        if demand.request.max_wait is not None:
            self.give_ups.set(demand, now + demand.request.max_wait)

    def enrol(self, demand: Demand, now: float, entries: list[Entry] | None = None) -> None:
        """Put a demand that wants leases in line, in place of any entries that it has."""
        if demand.entries:
            self._leave_lines(demand)
        if self.outdated or not demand.app.running:
            return
        demand.entries = entries_for(self, demand, now) if entries is None else entries
        if demand.vetted < self.removals:
            if demand.entries:
                demand.vetted = self.removals
            else:
                self.hopeless[demand] = None
        if demand.widening:
            self.fall_backs.set(demand, demand.since + (demand.reach + 1) * self.config.scheduler.locality_wait)
        request = demand.request
        for choice, entry in enumerate(demand.entries):
            entry.place = (request.priority, -request.depth, demand.arrival, choice, entry)
            entry.seat.join(entry)
            entry.shape.waiting += 1
            entry.partition.waiting[entry] = None
            if entry.shape.parts[0].gpus:
                entry.partition.pool.packer.observe(entry.shape.parts[0])
        if self.cached:
            self.newcomers += demand.entries
        self.stirred = True

    def _leave_lines(self, demand: Demand) -> None:
        for entry in demand.entries:
            entry.seat.leave(entry)
            entry.shape.waiting -= 1
            entry.place = ()
            del entry.partition.waiting[entry]
        demand.entries = []
        if demand.widening:
            self.fall_backs.cancel(demand)

    def withdraw(self, demand: Demand) -> None:
        if demand.count:
            self.want(demand, 0, demand.since)
        del self.demands[demand.request.id], demand.app.demands[demand.request.id]

    # Leases

    def grant(self, entry: Entry, spots: list[Spot], now: float, claim: Claim | None = None) -> None:
        """Start a lease for each part, in place of `claim` or the newest one. CPUs that a spot lacks are sublet."""
        demand = entry.demand
        if demand.claims:
            self.drop(claim or demand.claims[-1])
        waited = 0.0 if demand.held else now - demand.bare_since
        gang: list[Tenancy] | None = [] if len(spots) > 1 else None
        for index, spot in enumerate(spots):
            part, id, node = entry.shape.parts[index], next(self.lease_ids), spot.node
            lease = self.leases[id] = Lease(id, demand.request, node.name, part.resources, spot.cards, now, part.bundle)
            tenancy = Tenancy(lease, entry, spot, part.size, waited)
            self.tenancies[id] = node.tenancies[id] = demand.app.tenancies[id] = tenancy
            tenancy.shelf[tenancy] = None
            node.occupy(spot)
            entry.seat.charge(part.resources, spot.need.get(CPU, 0), 1)
            if spot.need is not part.need:
                self.sublets.borrow(tenancy, part.resources.cpus - spot.need.get(CPU, 0))
            if demand.spreads is not None:
                demand.spreads[entry.partition].leases.add(node, 1)
                entry.take_turn(node)
            if tenancy.yields:
                self.cached[tenancy] = None
                self.new_tasks.append(tenancy)
            if tenancy.ends < math.inf:
                self.time_limits.set(tenancy, tenancy.ends)
            if gang is not None:
                tenancy.gang = gang
                gang.append(tenancy)
            self.actions.append(Grant(lease))
        self.stirred = True
        demand.held += len(spots)
        self.want(demand, demand.count - 1, now)
        if demand.count:
            self._restart_patience(demand, now)

    def release(self, tenancy: Tenancy, now: float) -> None:
        id, spot, demand = tenancy.lease.id, tenancy.spot, tenancy.demand
        node = spot.node
        del self.leases[id], self.tenancies[id], node.tenancies[id], demand.app.tenancies[id]
        del tenancy.shelf[tenancy]
        if tenancy in self.forecasts[-1].leaving:
            for forecast in self.forecasts:
                forecast.forget(tenancy)
        node.occupy(spot, -1)
        node.pool.freed[node] = None
        tenancy.seat.charge(tenancy.lease.resources, spot.need.get(CPU, 0), -1)
        tenancy.seat.user.remember(tenancy.size, tenancy.lease.start, now, self.config.scheduler.usage_half_life)
        if tenancy.blocked or tenancy.lent or tenancy.loans:
            for heir, cpus in self.sublets.end(tenancy):
                self._inherit(heir, cpus)
        tenancy.released = True
        if demand.spreads is not None:
            demand.spreads[tenancy.partition].leases.add(node, -1)
        if tenancy.yields:
            self.cached.pop(tenancy, None)
        if tenancy.ends < math.inf:
            self.time_limits.cancel(tenancy)
        for hold in node.holds:
            if tenancy in hold.awaited:
                hold.awaited.remove(tenancy)
                node.free.add(hold.kept)
                self._keep(hold)
        self.stirred = True
        demand.held -= 1
        demand.bare_since = now

    def _inherit(self, heir: Tenancy, cpus: int) -> None:
        node, need, extra = heir.spot.node, heir.spot.need, {CPU: cpus}
        heir.spot = Spot(node, with_cpus(need, need.get(CPU, 0) + cpus), heir.spot.cards)
        node.occupy(Spot(node, extra))
        heir.seat.charge(Resources(), cpus, 1)
        for forecast in self.forecasts:
            if heir in forecast.leaving:
                forecast.expect(heir.seat, extra, -1)
        if heir in self.cached:
            self.new_tasks.append(heir)

    def ask_back(self, tenancy: Tenancy, now: float) -> None:
        if tenancy.asked is None and not tenancy.ending:
            tenancy.asked = now
            self.cached.pop(tenancy, None)
            self.actions.append(AskBack(tenancy.lease, when_idle=False))

    def evict(self, tenancy: Tenancy, reason: str, *, preempted: bool) -> None:
        if not tenancy.ending:
            self.actions.append(Evict(tenancy.lease, reason, preempted))
            self.expect_end(tenancy)

    def expect_end(self, tenancy: Tenancy) -> None:
        if not tenancy.ending:
            tenancy.ending = True
            self.time_limits.cancel(tenancy)
            self.cached.pop(tenancy, None)
            self.sublets.update(tenancy)
            for forecast in self.forecasts:
                forecast.mark(tenancy)
            self.stirred = True

    # Claims

    def hold(self, claim: Claim) -> None:
        entry = claim.entry
        self.claims[claim] = None
        entry.demand.claims.append(claim)
        self.keep_room(claim)
        if claim.right is Right.RESERVATION:
            entry.seat.leaf.reservation = claim
            entry.partition.reservations[claim] = None
        else:
            self.ripe[claim] = None
            entry.take_turn(claim.holds[0].spot.node)
            self._promise(claim, 1)

    def drop(self, claim: Claim) -> None:
        entry = claim.entry
        del self.claims[claim]
        entry.demand.claims.remove(claim)
        self.ripe.pop(claim, None)
        self.reviews.cancel(claim)
        self.free_room(claim)
        if claim.right is Right.RESERVATION:
            entry.seat.leaf.reservation = None
            del entry.partition.reservations[claim]
        else:
            self._promise(claim, -1)
        for share in entry.seat.charged:
            if share.parked:
                share.unpark()
        entry.seat.leaf.unpark_users()

    def _promise(self, claim: Claim, sign: int) -> None:
        seat, need = claim.entry.seat, claim.entry.shape.need
        for share in seat.charged:
            add(share.promised, need, sign)
        for forecast in self.forecasts[claim.right :]:
            forecast.expect(seat, need, sign)
            for victim in claim.victims:
                (forecast.mark if sign > 0 else forecast.unmark)(victim)

    def keep_room(self, claim: Claim) -> None:
        for hold in claim.holds:
            node = hold.spot.node
            if not node.holds:
                node.free = node.idle.copy()
                node.pool.held |= node.bit
            insort(node.holds, hold, key=lambda hold: hold.claim.turn)
            self._keep(hold)
            if claim.right is Right.RESERVATION:
                node.pool.reserved |= node.bit

    def _keep(self, hold: Hold) -> None:
        node, need = hold.spot.node, hold.spot.need
        for tenancy in hold.awaited:
            rest = plus(need, tenancy.spot.need, -1)
            need = {name: amount if name == GPU else max(0, rest[name]) for name, amount in need.items()}
        hold.kept = Spot(node, need, hold.spot.cards)
        node.free.add(hold.kept, -1)
        node.pool.changed.add(node)

    def free_room(self, claim: Claim) -> None:
        for hold in claim.holds:
            node = hold.spot.node
            node.holds.remove(hold)
            node.free.add(hold.kept)
            if not node.holds:
                node.free = node.idle
                node.pool.held ^= node.bit
            if claim.right is Right.RESERVATION:
                node.pool.reserved &= ~node.bit
            node.pool.changed.add(node)
            node.pool.freed[node] = None
