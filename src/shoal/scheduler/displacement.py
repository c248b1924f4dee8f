"""Clearing opportunistic leases out of the way of guaranteed ones.

Guaranteed work is placed as if they were not there. Its grant is withheld until its node really has the room, and its
queue is really within its maximum.

A lease and its nested work may be of different classes. Then each is charged in full, and `Tenancy.doubled` says how
many CPUs the two have in common while one is blocked.
"""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from shoal.model.config import Amounts
from shoal.scheduler.amounts import CPU, Tally, add, plus, with_cpus
from shoal.scheduler.cards import in_order_of_displacement
from shoal.scheduler.lines import dequeue
from shoal.scheduler.nodes import Node, Room, Spot
from shoal.scheduler.records import App, Tenancy
from shoal.scheduler.shares import QueueShare
from shoal.scheduler.state import State
from shoal.scheduler.sublet import descendants
from shoal.scheduler.types import Changed, Grant, Kind, Warn


def told(node: Node) -> list[Tenancy]:
    return [tenancy for tenancy in node.tenancies.values() if not tenancy.withheld]


def _opportunists(node: Node) -> list[Tenancy]:
    return list(node.twin.tenancies.values()) if node.twin else []


def real_room(node: Node, guaranteed: list[Tenancy]) -> Room:
    """What is left beside these leases and the opportunistic ones."""
    room, opportunists = node.empty.copy(), _opportunists(node)
    for tenancy in (*guaranteed, *opportunists):
        room.add(tenancy.spot, -1)
    room.amounts[CPU] += sum(_in_common(guaranteed, opportunists).values())
    return room


def _in_common(guaranteed: list[Tenancy], opportunists: list[Tenancy]) -> Counter[App]:
    doubled: Counter[App] = Counter()
    for tenancy in opportunists:
        if tenancy.doubled:
            doubled[tenancy.demand.app] += tenancy.doubled
    for app, cpus in doubled.items():
        doubled[app] = min(cpus, sum(tenancy.cpus for tenancy in guaranteed if tenancy.demand.app is app))
    return doubled


def _footprint(tenancy: Tenancy) -> Spot:
    spot = tenancy.spot
    return Spot(spot.node, with_cpus(spot.need, tenancy.cpus - tenancy.doubled), spot.cards)


class _RealRooms:
    """`real_room` with the leases that are told, kept up to date while many more are."""

    def __init__(self) -> None:
        self._rooms: dict[Node, Room] = {}
        self._unmatched: dict[Node, Counter[App]] = {}  # `doubled` CPUs, less those of the guaranteed leases

    def admit(self, tenancies: list[Tenancy]) -> bool:
        """Count them all in, if they really have room."""
        for tenancy in tenancies:
            self._count(tenancy, 1)
        if not any(self._rooms[tenancy.spot.node].overdrawn(tenancy.spot) for tenancy in tenancies):
            return True
        for tenancy in tenancies:
            self._count(tenancy, -1)
        return False

    def _count(self, tenancy: Tenancy, sign: int) -> None:
        node, app = tenancy.spot.node, tenancy.demand.app
        if node not in self._rooms:
            self._rooms[node], self._unmatched[node] = real_room(node, []), Counter()
            for other in _opportunists(node):
                self._unmatched[node][other.demand.app] += other.doubled
            for other in told(node):
                self._count(other, 1)
        room, unmatched = self._rooms[node], self._unmatched[node]
        room.add(tenancy.spot, -sign)
        room.amounts[CPU] += max(0, unmatched[app])
        unmatched[app] -= sign * tenancy.cpus
        room.amounts[CPU] -= max(0, unmatched[app])


class Displacer:
    def __init__(self, state: State) -> None:
        self._state = state

    def run(self, now: float) -> None:
        """Warn and evict what is in the way, and tell the grants that nothing is in the way of."""
        state = self._state
        due = list(state.displacements.due(now))
        for tenancy in due:
            state.unsettle(tenancy.spot.node)
        if not state.unsettled:
            return
        nodes, state.unsettled = state.unsettled, {}
        withheld = dict(state.withheld_under_caps)
        for node in nodes:
            withheld.update((tenancy, None) for tenancy in node.tenancies.values() if tenancy.withheld)
            if node.fleet.crowded & node.bit:
                self._end_overlaps(node, now)
                self._overlap(node)
                self._clear(node, now)
        over, rooms = self._get_under_caps(now), _RealRooms()
        tried: set[Tenancy] = set()
        for tenancy in sorted(withheld, key=lambda tenancy: tenancy.lease.id):
            if tenancy.withheld and (gang := tenancy.mates())[0] not in tried:
                tried.add(gang[0])
                self._tell_if_clear(gang, over, rooms, now)
        for tenancy in due:
            tenancy.deadline = None  # it was evicted, or else its room is no longer needed

    # Nested work

    def _end_overlaps(self, node: Node, now: float) -> None:
        """Forget the overlaps that are over, and ask tasks back where both leases run again."""
        opportunists, guaranteed = _opportunists(node), told(node)
        common = _in_common(guaranteed, opportunists)
        if not common:
            return
        spare = max(0, real_room(node, guaranteed).amounts[CPU])
        for app, cpus in common.items():
            left = needed = max(0, cpus - spare)
            spare -= cpus - needed
            for tenancy in opportunists:
                if tenancy.demand.app is app:
                    tenancy.doubled = min(tenancy.doubled, left)
                    left -= tenancy.doubled
            own = [tenancy for tenancy in (*guaranteed, *opportunists) if tenancy.demand.app is app]
            needed -= sum(tenancy.cpus for tenancy in own if tenancy.blocked or tenancy.asked is not None)
            for tenancy in sorted(own, key=lambda tenancy: -tenancy.lease.id):
                if needed > 0 and tenancy.yields and tenancy.cpus and not tenancy.blocked and tenancy.asked is None:
                    needed -= tenancy.cpus
                    self._state.ask_back(tenancy, now)

    @staticmethod
    def _overlap(node: Node) -> None:
        """Let withheld leases run on the CPUs of their application's blocked ones, which may be waiting for them."""
        blocked = [tenancy for tenancy in _opportunists(node) if tenancy.blocked and not tenancy.ending]
        if not blocked:
            return
        lacking = -real_room(node, list(node.tenancies.values())).amounts[CPU]
        for tenancy in filter(_may_be_nested, node.tenancies.values()):
            wanted = tenancy.cpus
            for lender in reversed(blocked):
                cpus = min(wanted, lacking, lender.cpus - lender.doubled)
                if cpus > 0 and lender.demand.app is tenancy.demand.app:
                    lender.doubled += cpus
                    lender.demand.app.overlaps = True
                    wanted, lacking = wanted - cpus, lacking - cpus

    # Displacing

    def _clear(self, node: Node, now: float) -> None:
        room = real_room(node, list(node.tenancies.values()))
        if all(free >= 0 for free in (*room.amounts.values(), *room.cards)):
            return
        taken = []
        for tenancy in in_order_of_displacement(_opportunists(node)):
            if room.overdrawn(spot := _footprint(tenancy)):
                room.add(spot)
                taken.append((tenancy, spot))
        needed = []
        for tenancy, spot in reversed(taken):  # a large lease may have made room enough without a smaller one
            room.add(spot, -1)
            if room.overdrawn(spot):
                room.add(spot)
                needed.append(tenancy)
        self._displace(reversed(needed), f"guaranteed work needs its room on node {node.name!r}", now)

    def _get_under_caps(self, now: float) -> set[tuple[QueueShare, str]]:
        """Displace what keeps the queues of withheld leases above their maxima. Gives those, with the resource."""
        state = self._state
        waiting: dict[QueueShare, list[Tenancy]] = {}
        for tenancy in state.withheld_under_caps:
            for queue in tenancy.seat.leaf.capped:
                waiting.setdefault(queue, []).append(tenancy)
        over: set[tuple[QueueShare, str]] = set()
        for queue, tenancies in waiting.items():
            partition = tenancies[0].partition
            twin = state.twins[partition.name]
            share = twin.queues[queue.config.name]
            used = plus(queue.used, plus(share.used, twin.queued.get(share, {}), -1))
            wanted = {name for tenancy in tenancies for name in tenancy.spot.need if name in queue.caps}
            if not _above(used, queue, wanted):
                continue
            nesting = {tenancy.demand.app for tenancy in tenancies if _may_be_nested(tenancy)}
            counted: dict[Tenancy, Amounts] = {}
            for other in partition.fleet.opportunists:
                if share in other.seat.charged:
                    counted[other] = other.spot.need
                    if other.demand.app in nesting and (other.blocked or other.doubled):
                        other.demand.app.overlaps = True
                        counted[other] = with_cpus(other.spot.need, 0)
                        used[CPU] -= other.cpus
            for other in in_order_of_displacement(counted):
                if names := _above(used, queue, wanted.intersection(counted[other])):
                    over.update((queue, name) for name in names)
                    add(used, counted[other], -1)
                    self._displace([other], f"queue {queue.config.name!r} is at its maximum with guaranteed work", now)
        return over

    def _displace(self, victims: Iterable[Tenancy], why: str, now: float) -> None:
        state, reason = self._state, f"It is opportunistic, and {why}."
        for victim in victims:
            for member in [other for mate in victim.mates() for other in (mate, *descendants(mate))]:
                if member.ending:
                    continue
                if member.yields:
                    state.ask_back(member, now)
                if member.deadline is None:
                    member.deadline = now + state.config.scheduler.opportunistic_grace
                    state.actions.append(Warn(member.lease, member.deadline, reason))
                    if member.deadline > now:
                        state.displacements.set(member, member.deadline)
                if member.deadline <= now:
                    state.evict(member, reason, preempted=True)

    # Telling

    def _tell_if_clear(
        self, gang: list[Tenancy], over: set[tuple[QueueShare, str]], rooms: _RealRooms, now: float
    ) -> None:
        for member in gang if over else ():
            if any((queue, name) in over for queue in member.seat.leaf.capped for name in member.spot.need):
                return
        if rooms.admit([member for member in gang if member.spot.node.fleet.crowded & member.spot.node.bit]):
            for member in gang:
                self._tell(member, now)

    def _tell(self, tenancy: Tenancy, now: float) -> None:
        state = self._state
        tenancy.ends += now - tenancy.lease.start
        lease = tenancy.lease = replace(tenancy.lease, start=now)
        state.end_withholding(tenancy)
        if waiter := state.queued.get(lease.id):
            dequeue(state, waiter)
            del state.changes[lease.id]
            state.actions.append(Changed(lease))
        state.start(tenancy)
        state.actions.append(Grant(lease))


def _may_be_nested(tenancy: Tenancy) -> bool:
    return tenancy.withheld and tenancy.lease.request.kind is not Kind.JOB


def _above(used: Tally, queue: QueueShare, names: Iterable[str]) -> list[str]:
    return [name for name in names if used[name] > queue.caps[name]]
