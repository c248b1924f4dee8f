"""What must always hold, worked out anew from the leases. For tests and for a live head alike."""

from collections import Counter, defaultdict

from shoal.model.config import Amounts
from shoal.model.resources import UNIT
from shoal.scheduler.amounts import CPU, Tally, add, amounts_of, plus, tally
from shoal.scheduler.nodes import Node, Room
from shoal.scheduler.records import Right, Tenancy
from shoal.scheduler.shares import Share
from shoal.scheduler.state import State
from shoal.scheduler.sublet import spare_of


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _same(first: Amounts, second: Amounts) -> bool:
    return not any(plus(first, second, -1).values())


def _same_room(first: Room, second: Room) -> bool:
    return _same(first.amounts, second.amounts) and first.cards == second.cards


def check(state: State) -> None:
    on_nodes = [id for node in state.nodes.values() for id in node.tenancies]
    _require(sorted(on_nodes) == sorted(state.tenancies) == sorted(state.leases), "The lists of leases differ.")
    for node in state.nodes.values():
        _check_node(state, node)
    for tenancy in state.tenancies.values():
        _check_lease(state, tenancy)
    _check_shares(state)
    _check_demands(state)


def _check_node(state: State, node: Node) -> None:
    room = node.empty.copy()
    for tenancy in node.tenancies.values():
        room.add(tenancy.spot, -1)
    _require(min(room.amounts.values(), default=0) >= 0, f"Node {node.name} is overcommitted.")
    _require(min(room.cards, default=0) >= 0, f"A card of node {node.name} is held twice.")
    _require(_same_room(room, node.idle), f"The idle room of node {node.name} disagrees with its leases.")
    _require(not (node.away and node.tenancies), f"Node {node.name} is away and has leases.")
    _require(node.bit & node.pool.open or not node.holds, f"Room is held on node {node.name}, which is closed.")
    for hold in node.holds:
        _require(node.idle.barred.isdisjoint(hold.spot.cards), f"A card of {node.name} in outside use is promised.")
        _require(hold.claim in state.claims, f"Node {node.name} holds room for nobody.")
        room.add(hold.kept, -1)
    _require(_same_room(room, node.free), f"The free room of node {node.name} disagrees with its holds.")


def _check_lease(state: State, tenancy: Tenancy) -> None:
    lease, spot = tenancy.lease, tenancy.spot
    backing = plus(spot.need, {CPU: sum(tenancy.loans.values())})
    _require(_same(backing, amounts_of(lease.resources)), f"Lease {lease.id} is not charged or lent what it holds.")
    cards = -(-lease.resources.gpus // UNIT)
    _require(len(set(lease.gpus)) == cards and lease.gpus == spot.cards, f"Lease {lease.id} has the wrong cards.")
    accounts, only = spot.node.spec.accounts, lease.request.placement.cards
    _require(accounts is None or tenancy.demand.app.user in accounts, f"Lease {lease.id} is on another user's node.")
    _require(not only or set(lease.gpus) <= set(only), f"Lease {lease.id} has a card that it did not ask for.")
    _require(sum(tenancy.lent.values()) <= lease.resources.cpus, f"Lease {lease.id} lends more than it has.")
    for lender, cpus in tenancy.loans.items():
        near = lender.spot.node is spot.node and lender.seat is tenancy.seat and lender.lease.id in state.leases
        _require(near and lender.lent.get(tenancy) == cpus, f"Lease {lease.id} has a loan that nothing backs.")
    listed = tenancy in tenancy.demand.app.lenders.get(spot.node, ())
    _require(listed == bool(spare_of(tenancy)), f"The spare CPUs of lease {lease.id} are listed wrongly.")
    if len(tenancy.demand.bundles) > 1:
        gang = tenancy.gang or []
        whole = sorted(member.lease.bundle for member in gang) == list(range(len(tenancy.demand.bundles)))
        _require(
            whole and all(member.lease.start == lease.start for member in gang), f"Lease {lease.id} is in half a gang."
        )


def _check_shares(state: State) -> None:
    used: defaultdict[Share, Tally] = defaultdict(tally)
    promised: defaultdict[Share, Tally] = defaultdict(tally)
    for tenancy in state.tenancies.values():
        for share in tenancy.seat.charged:
            add(used[share], tenancy.spot.need)
    for claim in state.claims:
        for share in claim.entry.seat.charged if claim.right is not Right.RESERVATION else ():
            add(promised[share], claim.entry.shape.need)
    shares: set[Share] = {seat for app in state.admission.apps.values() for seat in app.seats.values()}
    for partition in state.partitions.values():
        for name, queue in partition.queues.items():
            shares.update((queue, *queue.users.values()))
            for resource, most in queue.limits.max.items():
                allowed = max(most, queue.inherited.get(resource, 0))
                _require(queue.used[resource] <= allowed, f"Queue {name!r} is above its maximum of {resource}.")
    for share in shares | used.keys():
        _require(_same(share.used, used[share]), "The use of a queue, user or application disagrees with its leases.")
        _require(_same(share.promised, promised[share]), "What is promised disagrees with the claims.")
    for right, forecast in enumerate(state.forecasts):
        claims = [claim for claim in state.claims if claim.right <= right]
        reasons = Counter(victim for claim in claims for victim in claim.victims if victim.lease.id in state.leases)
        reasons.update(tenancy for tenancy in state.tenancies.values() if tenancy.ending)
        _require(reasons == forecast.leaving, "The leases that are leaving disagree with the claims.")
        _require(claims or reasons or not forecast.changes, "A change of use is forecast for no reason.")


def _check_demands(state: State) -> None:
    held = Counter(tenancy.demand for tenancy in state.tenancies.values())
    waiting: Counter[Share] = Counter()
    for id, demand in state.demands.items():
        _require(demand.held == held[demand], f"Request {id!r} miscounts its leases.")
        _require(len(demand.claims) <= demand.count, f"More is held for request {id!r} than it wants.")
        _require(demand.count or not demand.entries, f"Request {id!r} is in line and wants nothing.")
        for entry in demand.entries:
            waiting.update(entry.seat.path)
    _require(all(share.waiting == number for share, number in waiting.items()), "A line miscounts its requests.")
    claims = sum(len(demand.claims) for demand in state.demands.values())
    _require(claims == len(state.claims), "Room is held for a request that is gone.")
