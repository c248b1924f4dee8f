"""The few changes to the scheduler's state from which every decision is made up."""

import math

from shoal.scheduler.amounts import CPU, amounts_of, dominant, resources_of, with_cpus
from shoal.scheduler.cards import on_quietest_cards
from shoal.scheduler.claims import Claims, stop_awaiting
from shoal.scheduler.entries import entries_for
from shoal.scheduler.homes import home_on, lodgers, split, unused, whole
from shoal.scheduler.nodes import Node, Spot
from shoal.scheduler.records import Claim, Demand, Entry, Right, Tenancy
from shoal.scheduler.types import AskBack, Evict, Grant, Lease


class State(Claims):
    def outdate(self, now: float) -> None:
        self.outdated, self.outdated_at = True, now

    def refresh(self, now: float) -> None:
        """Work out all guarantees and shapes anew. It is put off, so that many nodes can join for the price of one."""
        self.outdated = False
        self.reaches.clear()
        waiting = [demand for demand in self.demands.values() if demand.count]
        for demand in waiting:
            self._leave_lines(demand)
        for partition in self.layers:
            partition.configure(self.config)
        for app in self.admission.apps.values():
            for seat in [seat for member in app.family() for seat in member.seats.values()]:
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
                self.put_off.pop(claim, None)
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
            self.restart_patience(demand, now)
            self.enrol(demand, now, entries)
        elif wanted > before == len(demand.claims):
            self.stirred = True

    def restart_patience(self, demand: Demand, now: float) -> None:
        if demand.request.max_wait is not None:
            demand.gives_up = now + demand.request.max_wait
            self.give_ups.set(demand, demand.gives_up)

    def enrol(self, demand: Demand, now: float, entries: list[Entry] | None = None) -> None:
        """Put a demand that wants leases in line, in place of any entries that it has."""
        if demand.entries:
            self._leave_lines(demand)
        if self.outdated or not demand.app.running:
            return
        demand.entries = entries_for(self, demand, now) if entries is None else entries
        if demand.entries:
            demand.vetted = self.removals
        elif demand.vetted < self.removals and not demand.waits:
            self.hopeless[demand] = None
        else:
            demand.vetted = math.inf
        if demand.widening:
            self.fall_backs.set(demand, demand.since + (demand.reach + 1) * self.config.scheduler.locality_wait)
        request = demand.request
        for choice, entry in enumerate(demand.entries):
            entry.place = (request.priority, -request.depth, demand.arrival, choice, entry)
            entry.seat.join(entry)
            entry.shape.waiting += 1
            entry.partition.waiting[entry] = None
            if entry.shape.parts[0].gpus:
                entry.partition.fleet.packer.observe(entry.shape.parts[0])
        if request.home:
            self.asking_jobs[demand.app] = None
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
        while demand.withheld:
            self.cancel(next(reversed(demand.withheld)), demand.since)
        if demand.count:
            self.want(demand, 0, demand.since)
        del self.demands[demand.request.id], demand.app.demands[demand.request.id]

    # Leases

    def grant(self, entry: Entry, spots: list[Spot], now: float, claim: Claim | None = None) -> None:
        """Start a lease for each part, in place of `claim` or the newest one. CPUs that a spot lacks are sublet."""
        demand, partition = entry.demand, entry.partition
        if demand.claims:
            self.drop(claim or demand.claims[-1])
        withheld = False
        if (crowded := partition.fleet.crowded) and entry.shape.need:
            withheld = bool(entry.seat.leaf.capped) or any(spot.node.bit & crowded for spot in spots)
            if not any(home_on(demand.app, spot.node) for spot in spots):
                spots = on_quietest_cards(entry.shape.parts, spots)
        waited = 0.0 if demand.held else now - demand.bare_since
        gang: list[Tenancy] | None = [] if len(spots) > 1 else None
        opportunistic = partition.host is not None
        for index, spot in enumerate(spots):
            part, id, node = entry.shape.parts[index], self.ids.next, spot.node
            self.ids.next += 1
            lease = Lease(id, demand.request, node.name, part.resources, spot.cards, now, part.bundle, opportunistic)
            tenancy = self.place(Tenancy.of(lease, entry, spot, part.size, waited))
            if spot.need is not part.need:
                self.sublets.borrow(tenancy, part.resources.cpus - tenancy.cpus)
            if demand.app.parent:
                self.lodge(tenancy)
            if opportunistic or demand.spreads is not None:
                entry.take_turn(node)
            if gang is not None:
                tenancy.gang = gang
                gang.append(tenancy)
            if not withheld:
                self.start(tenancy)
                self.actions.append(Grant(lease))
                continue
            self.withhold(tenancy)
            if not index:
                demand.withheld[tenancy] = None
        self.serve(demand, now)

    def serve(self, demand: Demand, now: float) -> None:
        self.want(demand, demand.count - 1, now)
        if demand.count:
            self.restart_patience(demand, now)

    def place(self, tenancy: Tenancy) -> Tenancy:
        """Give a lease its room, and charge it."""
        id, spot, demand = tenancy.lease.id, tenancy.spot, tenancy.demand
        node = spot.node
        self.tenancies[id] = node.tenancies[id] = demand.app.tenancies[id] = tenancy
        tenancy.shelf[tenancy] = None
        node.occupy(spot)
        tenancy.seat.charge(tenancy.lease.resources, spot.need.get(CPU, 0), 1)
        if demand.spreads is not None:
            demand.spreads[tenancy.partition].leases.add(node, 1)
        if host := node.host:
            host.fleet.opportunists[tenancy] = None
            host.fleet.crowded |= host.bit
        demand.held += 1
        self.stirred = True
        return tenancy

    def start(self, tenancy: Tenancy) -> None:
        self.leases[tenancy.lease.id] = tenancy.lease
        if tenancy.yields:
            self.cached[tenancy] = None
            self.new_tasks.append(tenancy)
        if tenancy.ends < math.inf:
            self.time_limits.set(tenancy, tenancy.ends)

    def withhold(self, tenancy: Tenancy) -> None:
        tenancy.withheld = True
        self.unsettled[tenancy.spot.node] = None
        if tenancy.seat.leaf.capped:
            self.withheld_under_caps[tenancy] = None

    def end_withholding(self, tenancy: Tenancy) -> None:
        tenancy.withheld = False
        tenancy.demand.withheld.pop(tenancy, None)
        self.withheld_under_caps.pop(tenancy, None)

    def release(self, tenancy: Tenancy, now: float) -> None:
        if tenancy.inside:
            self.dislodge(tenancy)
        for lodger in lodgers(tenancy) if tenancy.unused else ():  # so their room is free only when they too have gone
            self.dislodge(lodger)
        id, spot, demand = tenancy.lease.id, tenancy.spot, tenancy.demand
        node = spot.node
        del self.tenancies[id], node.tenancies[id], demand.app.tenancies[id], tenancy.shelf[tenancy]
        if tenancy in self.forecasts[-1].leaving:
            for forecast in self.forecasts:
                forecast.forget(tenancy)
        node.occupy(spot, -1)
        node.gain()
        node.vacated = now
        tenancy.seat.charge(tenancy.lease.resources, spot.need.get(CPU, 0), -1)
        if tenancy.withheld:
            self.end_withholding(tenancy)
        else:
            del self.leases[id]
            if tenancy.adopted and not demand.app.parent:  # only some of the nodes were back by then
                tenancy.size = dominant(amounts_of(tenancy.lease.resources), node.fleet.capacity)
            tenancy.seat.user.remember(tenancy.size, tenancy.lease.start, now, self.config.scheduler.usage_half_life)
        if tenancy.blocked or tenancy.lent or tenancy.loans:
            for heir, cpus in self.sublets.end(tenancy):
                self.charge_cpus(heir, cpus)
                heir.doubled += (passed := min(cpus, tenancy.doubled))
                tenancy.doubled -= passed
                self.lodge(heir)
        tenancy.released = True
        if demand.spreads is not None:
            demand.spreads[tenancy.partition].leases.add(node, -1)
        if tenancy.yields:
            self.cached.pop(tenancy, None)
        if tenancy.ends < math.inf:
            self.time_limits.cancel(tenancy)
        if node.holds:
            stop_awaiting(tenancy)
        if self.twins:
            self.unsettle(node)
            if host := node.host:
                del host.fleet.opportunists[tenancy]
                self.displacements.cancel(tenancy)
                if not node.tenancies:
                    host.fleet.crowded ^= host.bit
        self.stirred = True
        demand.held -= 1
        demand.bare_since = now

    def unsettle(self, node: Node) -> None:
        """Have a node looked at again, if opportunistic leases are or were on it, or a grant waits for a maximum."""
        if node.host or node.fleet.crowded & node.bit or self.withheld_under_caps:
            self.unsettled[node.host or node] = None

    def is_untold(self, tenancy: Tenancy) -> bool:
        """Whether its grant can still be undone. A request's grants are undone only once in a pass, so that it ends."""
        return tenancy.withheld or (tenancy.lease.id >= self.first_untold and tenancy.demand not in self.undone)

    def cancel(self, tenancy: Tenancy, now: float) -> None:
        """Undo a grant that has not been told."""
        for member in reversed(tenancy.mates()):
            self.release(member, now)

    def retract(self, tenancy: Tenancy, now: float) -> None:
        """Undo a grant that has not been told, and put its request back where it stood in line."""
        demand = tenancy.demand
        self.cancel(tenancy, now)
        if tenancy.lease.id in self.queued:  # it was being promoted, and is still in its node's line
            return
        demand.bare_since = now - tenancy.waited
        demand.count += 1
        if demand.count == 1:
            self.enrol(demand, now)
            if demand.request.max_wait is not None:
                self.give_ups.set(demand, demand.gives_up)

    def charge_cpus(self, heir: Tenancy, cpus: int) -> None:
        """Charge a lease for CPUs that it had on loan, or with a negative number the reverse."""
        node, need = heir.spot.node, heir.spot.need
        heir.spot = Spot(node, with_cpus(need, heir.cpus + cpus), heir.spot.cards)
        self._charge(heir, Spot(node, {CPU: abs(cpus)}), 1 if cpus > 0 else -1)

    def _charge(self, tenancy: Tenancy, change: Spot, sign: int) -> None:
        change.node.occupy(change, sign)
        tenancy.seat.charge(resources_of(change.need), change.need.get(CPU, 0), sign)
        for forecast in self.forecasts:
            if tenancy in forecast.leaving:
                forecast.expect(tenancy.seat, change.need, -sign)
        if sign > 0 and tenancy in self.cached:
            self.new_tasks.append(tenancy)

    def lodge(self, tenancy: Tenancy) -> None:
        """Put as much of a lease inside its home as there is room for."""
        if home := home_on(tenancy.demand.app, tenancy.spot.node):
            self.dislodge(tenancy)
            inside, rest = split(tenancy.spot, unused(home))
            if inside.need:
                tenancy.inside, tenancy.spot = inside, rest
                tenancy.size = dominant(rest.need, rest.node.fleet.capacity)
                tenancy.doubled = min(tenancy.doubled, tenancy.cpus)
                unused(home).add(inside, -1)
                self._charge(tenancy, inside, -1)
                rest.node.gain()

    def dislodge(self, tenancy: Tenancy) -> None:
        if (inside := tenancy.inside) and (home := tenancy.demand.app.home()):
            tenancy.spot, tenancy.inside = whole(tenancy), None
            unused(home).add(inside)
            self._charge(tenancy, inside, 1)

    def ask_back(self, tenancy: Tenancy, now: float) -> None:
        if tenancy.withheld:
            self.unwanted[tenancy] = None
        elif tenancy.asked is None and not tenancy.ending:
            tenancy.asked = now
            self.cached.pop(tenancy, None)
            self.actions.append(AskBack(tenancy.lease, when_idle=False))

    def ask_back_when_idle(self, tenancy: Tenancy) -> None:
        if tenancy in self.cached:
            del self.cached[tenancy]
            self.actions.append(AskBack(tenancy.lease, when_idle=True))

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
