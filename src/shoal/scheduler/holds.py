"""Taking the room that a claim holds out of its nodes' free room, and putting it back."""

from bisect import insort

from shoal.scheduler.amounts import GPU, plus
from shoal.scheduler.nodes import Spot
from shoal.scheduler.records import Claim, Hold, Right, Tenancy


def keep_room(claim: Claim) -> None:
    for hold in claim.holds:
        node = hold.spot.node
        if not node.holds:
            node.free = node.idle.copy()
            node.pool.held |= node.bit
        insort(node.holds, hold, key=lambda hold: hold.claim.turn)
        _keep(hold)
        if claim.right is Right.RESERVATION:
            node.pool.reserved |= node.bit
        elif node.twin:  # room that is only reserved may stay idle for long, so opportunistic work may use it
            node.twin.occupy(hold.kept)


def _keep(hold: Hold) -> None:
    node, need = hold.spot.node, hold.spot.need
    for tenancy in hold.awaited:
        rest = plus(need, tenancy.spot.need, -1)
        need = {name: amount if name == GPU else max(0, rest[name]) for name, amount in need.items()}
    hold.kept = Spot(node, need, hold.spot.cards)
    node.free.add(hold.kept, -1)
    node.pool.changed.add(node)


def stop_awaiting(tenancy: Tenancy) -> None:
    """Keep the room of a lease that has ended for the reservations that counted on it."""
    node = tenancy.spot.node
    for hold in node.holds:
        if tenancy in hold.awaited:
            hold.awaited.remove(tenancy)
            node.free.add(hold.kept)
            _keep(hold)


def free_room(claim: Claim) -> None:
    for hold in claim.holds:
        node = hold.spot.node
        node.holds.remove(hold)
        node.free.add(hold.kept)
        if not node.holds:
            node.free = node.idle
            node.pool.held ^= node.bit
        if claim.right is Right.RESERVATION:
            node.pool.reserved &= ~node.bit
        elif node.twin:
            node.twin.occupy(hold.kept, -1)
        node.pool.changed.add(node)
        node.gain()
