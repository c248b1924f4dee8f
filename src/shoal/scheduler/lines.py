"""The line of opportunistic jobs on each node. The nodes and partitions here are twins."""

from msgspec.structs import replace

from shoal.scheduler.amounts import add, plus
from shoal.scheduler.limits import excess
from shoal.scheduler.nodes import Node
from shoal.scheduler.records import Entry, Tenancy, Waiter
from shoal.scheduler.state import State
from shoal.scheduler.types import Grant, Lease, Queued


def shortest_line(entry: Entry, among: int) -> Node | None:
    """Of equal lines, a preferred one."""
    part, partition = entry.shape.parts[0], entry.partition
    for tier in partition.lines.tiers(among & part.nodes):
        for nodes in (*entry.preferred, tier):
            for node in partition.fleet.each(tier & nodes):
                if node.could_hold(part):
                    return node
    return None


def enqueue(state: State, entry: Entry, node: Node, now: float) -> None:
    demand, id = entry.demand, state.ids.next
    state.ids.next += 1
    lease = Lease(id, demand.request, node.name, entry.shape.parts[0].resources, (), now, 0, True)
    join_line(state, Waiter(lease, entry, node))
    state.actions.append(Queued(lease))
    state.serve(demand, now)
    assert node.host is not None
    for tenancy in (*node.host.tenancies.values(), *node.tenancies.values()) if state.cached else ():
        state.ask_back_when_idle(tenancy)


def join_line(state: State, waiter: Waiter) -> None:
    id = waiter.lease.id
    state.leases[id] = waiter.lease
    state.queued[id] = waiter.node.line[id] = waiter.entry.demand.app.queued[id] = waiter
    _charge(waiter, 1)


def dequeue(state: State, waiter: Waiter) -> None:
    id = waiter.lease.id
    del state.leases[id], state.queued[id], waiter.node.line[id], waiter.entry.demand.app.queued[id]
    _charge(waiter, -1)


def leave_line(state: State, waiter: Waiter, now: float) -> None:
    """End a lease that has not started."""
    stop_promotion(state, waiter, now)
    dequeue(state, waiter)


def stop_promotion(state: State, waiter: Waiter, now: float) -> None:
    state.changes.pop(waiter.lease.id, None)
    if tenancy := state.tenancies.get(waiter.lease.id):
        state.cancel(tenancy, now)


def _charge(waiter: Waiter, sign: int) -> None:
    entry, resources = waiter.entry, waiter.lease.resources
    entry.seat.charge(resources, resources.cpus, sign)
    for share in entry.seat.charged:
        add(queued := entry.partition.queued[share], entry.shape.need, sign)
        if not any(queued.values()):
            del entry.partition.queued[share]
    entry.partition.lines.add(waiter.node, sign)
    waiter.node.gain()  # another lease may be first now


def start_waiters(state: State, node: Node, now: float) -> bool:
    """Start leases for as long as the first has room. Tells whether one was passed over because of a ceiling."""
    refused = False
    for waiter in list(node.line.values()):
        old, part = waiter.entry, waiter.entry.shape.parts[0]
        if waiter.ending or waiter.lease.id in state.tenancies or (node.idle.barred and not node.could_hold(part)):
            continue
        entry = Entry(old.demand, old.partition, old.shape)  # under today's limits
        if _is_refused(entry):
            refused = True
            continue
        if not (spot := node.fit(node.free, part)):
            break
        dequeue(state, waiter)
        lease = replace(waiter.lease, gpus=spot.cards, start=now)
        state.start(state.place(Tenancy.of(lease, entry, spot, part.size, now - waiter.lease.start)))
        state.actions.append(Grant(lease))
    return refused


def _is_refused(entry: Entry) -> bool:
    queued = entry.partition.queued
    return bool(excess(entry, entry.shape.need, lambda share: plus(share.used, queued.get(share, {}), -1)))
