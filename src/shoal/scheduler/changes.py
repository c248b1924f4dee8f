"""Promoting and demoting leases in place."""

from msgspec.structs import replace

from shoal.model.errors import InfeasibleError
from shoal.scheduler.cards import on_quietest_cards
from shoal.scheduler.homes import lodgers
from shoal.scheduler.limits import refusal
from shoal.scheduler.lines import stop_promotion
from shoal.scheduler.nodes import Node, Spot
from shoal.scheduler.reasons import why_not_opportunistic
from shoal.scheduler.records import Entry, Tenancy, Waiter
from shoal.scheduler.state import State
from shoal.scheduler.types import Changed


def ask_for_change(state: State, lease_id: int, opportunistic: bool, now: float) -> None:
    if not (lease := state.leases.get(lease_id)):
        return
    if waiter := state.queued.get(lease_id):
        if opportunistic:
            stop_promotion(state, waiter, now)
    elif opportunistic != lease.opportunistic:
        tenancy = state.tenancies[lease_id]
        if tenancy.gang:
            raise InfeasibleError(f"Lease {lease_id} is one of a gang, and cannot be promoted or demoted.")
        if tenancy.inside:
            raise InfeasibleError(f"Lease {lease_id} lies inside its job's own lease, and has the class of that.")
        if opportunistic and (refusal := why_not_opportunistic(state, tenancy.demand)):
            raise InfeasibleError(refusal)
    state.changes[lease_id] = opportunistic


def apply_changes(state: State, opportunistic: bool, now: float) -> bool:
    """Make the demotions, or the promotions, that can be made. Tells whether any room changed hands."""
    changed = False
    for id in [id for id, wanted in state.changes.items() if wanted == opportunistic]:
        lease, tenancy, waiter = state.leases.get(id), state.tenancies.get(id), state.queued.get(id)
        if lease is None or (waiter.ending if waiter else state.tenancies[id].ending):
            del state.changes[id]
        elif lease.opportunistic == opportunistic:
            del state.changes[id]
            state.actions.append(Changed(lease))
        elif waiter:
            changed |= tenancy is None and _promote_waiter(state, waiter, now)
        elif _move(state, state.tenancies[id], now):
            del state.changes[id]
            changed = True
    return changed


def _promote_waiter(state: State, waiter: Waiter, now: float) -> bool:
    """Give it guaranteed room on its node. It leaves the line when that grant is told."""
    old, node = waiter.entry, waiter.node.host
    assert node is not None and old.partition.host is not None
    part = old.shape.parts[0]
    if not (spot := node.fit(node.free, part)):
        return False
    entry = Entry(old.demand, old.partition.host, old.shape)
    if refusal(entry, part.need, now):
        return False
    (spot,) = on_quietest_cards([part], [spot])
    lease = replace(waiter.lease, gpus=spot.cards, start=now, opportunistic=False)
    state.withhold(state.place(Tenancy.of(lease, entry, spot, part.size, now - waiter.lease.start)))
    waiter.node.gain()
    return True


def _move(state: State, old: Tenancy, now: float) -> bool:
    """Take a running lease from a node to its twin, or back."""
    partition = old.partition.host or state.twin_of(old.partition)
    node = partition.fleet.nodes[old.spot.node.place]
    if old.loans or old.lent or old.inside or lodgers(old) or _overlaps(old, node if node.host else old.spot.node):
        return False
    entry, spot = Entry(old.demand, partition, old.shape), Spot(node, old.spot.need, old.spot.cards)
    if not node.host:
        room = node.free.copy()
        room.add(spot, -1)
        if room.overdrawn(spot) or refusal(entry, spot.need, now):
            return False
    new = Tenancy.of(replace(old.lease, opportunistic=node.host is not None), entry, spot, old.size, old.waited)
    new.asked, new.blocked, cached = old.asked, old.blocked, old in state.cached
    state.release(old, now)
    state.start(state.place(new))
    if not cached:
        state.cached.pop(new, None)
    state.sublets.update(new)
    state.unsettle(node)
    state.actions.append(Changed(new.lease))
    return True


def _overlaps(tenancy: Tenancy, twin: Node) -> bool:
    return any(other.doubled and other.demand.app is tenancy.demand.app for other in twin.tenancies.values())
