"""Why a request waits or is refused, in words. The numbers come from the filters and ceilings that decide."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from operator import itemgetter

from shoal.model.resources import UNIT
from shoal.scheduler.amounts import CPU, MEMORY, in_words, resources_of
from shoal.scheduler.entries import all_candidates, home_of
from shoal.scheduler.limits import Excess, Limit, excess, in_use_or_promised, lasting_excess
from shoal.scheduler.nodes import Node, Part, Room
from shoal.scheduler.records import Claim, Demand, Entry, Right
from shoal.scheduler.rights import Booking
from shoal.scheduler.shapes import Shape
from shoal.scheduler.shares import QueueShare
from shoal.scheduler.state import State


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _needs(entry: Entry) -> str:
    shape = entry.shape
    if shape.key.strategy is None:
        return f"needs {shape.parts[0].resources} on one node"
    return f"needs {resources_of(shape.need)} in {_count(len(shape.parts), 'bundle')} ({shape.key.strategy})"


def _census(entry: Entry, part: Part, room: Callable[[Node], Room] | None = None) -> str:
    """How many nodes fall to each filter."""
    pool = entry.partition.pool
    fallen: Counter[str] = Counter()
    left = pool.everyone
    for fault, passing in part.filters:
        fallen[fault] += (left & ~passing).bit_count()
        left &= passing
    for node in pool.each(left if room else 0):
        assert room is not None
        if node.away or node.draining:
            fallen["away" if node.away else "draining"] += 1
        elif not (lacking := node.lacks(left_over := room(node), part)):
            fallen["with room for its largest bundle" if entry.shape.key.strategy else "with room"] += 1
        elif left_over.barred and node.fit(Room(left_over.amounts, left_over.cards), part):
            fallen["with GPUs in use outside Shoal"] += 1
        elif node.holds and room is _free_room and node.fit(node.idle, part):
            fallen[f"held for application {node.holds[0].claim.entry.demand.app.id!r}"] += 1
        else:
            fallen[f"without {in_words(lacking[-1], part.need[lacking[-1]])} free"] += 1
    where = f" in partition {entry.partition.name!r}" if entry.partition.name else ""
    listed = ", ".join(f"{number:,} {fault}" for fault, number in fallen.items() if number)
    return f"Of {_count(len(pool.nodes), 'node')}{where}: {listed}."


def _ceiling(entry: Entry, over: Excess) -> str:
    name = over.resource
    used, allowed = in_words(name, over.used), in_words(name, over.allowed)
    queue = (over.share if isinstance(over.share, QueueShare) else entry.seat.leaf).config.name
    if over.limit is Limit.USER:
        return f"{entry.demand.app.user!r} holds {used} in queue {queue!r}, where the user limit is {allowed}."
    taken = f"Queue {queue!r} has {used} in use or promised, and its" if over.used else f"In queue {queue!r} the"
    ending = ", which work that cannot be preempted must stay within" if over.limit is Limit.GUARANTEE else ""
    pool = entry.partition.pool
    if entry.demand.entries and (absent := (pool.everyone ^ pool.present).bit_count()):
        ending += f", with {_count(absent, 'node')} away or drained"
    return f"{taken} {over.limit.value} is {allowed}{ending}."


def why_not_opportunistic(state: State, demand: Demand) -> str:
    """Empty if it may be."""
    name, queue = demand.request.name, state.config.by_name[demand.app.queue]
    if not queue.opportunistic:
        return f"{name} cannot be opportunistic: queue {queue.name!r} forbids such work. Use another queue."
    if not demand.request.preemptible:
        return f"{name} cannot be both opportunistic and not preemptible. Choose one."
    return ""


def why_impossible(state: State, demand: Demand) -> str:
    """For a demand that has no entries although its application runs."""
    name, home, queue = demand.request.name, home_of(state, demand), state.config.by_name[demand.app.queue]
    if demand.request.opportunistic and (refusal := why_not_opportunistic(state, demand)):
        return refusal
    if not queue.may_use(home):
        return f"{name} asks for partition {home!r}, which queue {queue.name!r} may not use."
    found = all_candidates(state, demand)
    entry = min((entry for entry in found if entry.partition.pool.nodes), key=_hopeless, default=None)
    if entry is None:
        return f"{name} needs a node in {f'partition {home!r}' if home else 'the default partition'}, which has none."
    if entry.shape.possible and (over := lasting_excess(entry)):
        return f"{name} {_needs(entry)}. {_ceiling(entry, over)} Ask for less, or use another queue."
    pool = entry.partition.pool
    part = next((part for part in entry.shape.parts if not part.nodes), None)
    if part is None:
        nodes = _count(entry.shape.nodes.bit_count(), "node")
        return f"{name} {_needs(entry)}; the {nodes} that it could use cannot hold them so, even when empty."
    for resource, amount in part.need.items():
        largest = max((node for node, _ in pool.builds()), key=lambda node: node.empty.amounts.get(resource, 0))
        if (most := largest.empty.amounts.get(resource, 0)) < amount:
            start = f"{name} needs {in_words(resource, amount)} on one node;"
            if not most:
                return f"{start} no node has any. Ask for none, or add a node that has."
            has, less = (in_words(resource, most), "less") if resource == MEMORY else (f"{most / UNIT:g}", "fewer")
            advice = f"Ask for {less}, or spread it with a placement group."
            return f"{start} the largest node has {has} ({largest.name}). {advice}"
    return f"{name} {_needs(entry)}, and no node could hold that. {_census(entry, part)}"


def _hopeless(entry: Entry) -> bool:
    return not entry.shape.possible


def why_not_booked(planner: Booking) -> str:
    entry = planner.entry
    start, part = f"{entry.demand.request.name} {_needs(entry)}", entry.shape.parts[0]
    suitable = entry.partition.pool.each(part.nodes & entry.partition.pool.open)
    if not any(node.could_hold(part) for node in suitable):
        return f"{start}, and no node that could hold it is available. {_census(entry, part, _lasting_room)}"
    if entry.partition.host and not planner.refusal:
        return f"{start}, is opportunistic, and finds no idle room. {_census(entry, part, _free_room)}"
    start += ", and does not fit beside the actors and jobs already there."
    detail = _ceiling(entry, planner.refusal) if planner.refusal else _census(entry, part, _lasting_room)
    return f"{start} {detail} End one of them, or ask for less."


def _free_room(node: Node) -> Room:
    return node.free


def _lasting_room(node: Node) -> Room:
    room = node.empty.copy()
    room.barred = node.idle.barred
    for tenancy in node.tenancies.values():
        if not tenancy.yields and not tenancy.ending:
            room.add(tenancy.spot, -1)
            room.amounts[CPU] -= sum(tenancy.loans.values())
    for hold in node.holds:
        if hold.claim.right is Right.BOOKING:
            room.add(hold.spot, -1)
    return room


def why_waiting(state: State, demand: Demand, censuses: dict[Shape, str] | None = None) -> str:
    """`censuses` is for several calls between which no node's free room changes."""
    censuses = {} if censuses is None else censuses
    if not demand.app.running:
        return state.admission.obstacle(demand.app)
    if not demand.count:
        nodes = _some(dict.fromkeys(mate.lease.node for first in demand.withheld for mate in first.mates()))
        return f"Room is held for it on {nodes}. It waits for opportunistic leases to be displaced."
    if not demand.entries:
        return why_impossible(state, demand)
    claim = demand.claims[0] if demand.claims else None
    entry = claim.entry if claim else demand.entries[0]
    sentences = [f"It {_needs(entry)}."]
    if over := excess(entry, entry.shape.need, in_use_or_promised(entry)):
        sentences.append(_ceiling(entry, over))
    elif not claim or claim.right is Right.RESERVATION:
        if entry.shape not in censuses:
            censuses[entry.shape] = _census(entry, entry.shape.parts[0], _free_room)
        sentences.append(censuses[entry.shape])
        if entry.shape.key.lines_up:
            most = _count(state.config.scheduler.opportunistic_line, "lease")
            sentences.append(f"It is opportunistic, and every line that it could join is full, at {most}.")
        elif entry.partition.host:
            sentences.append("It is opportunistic, and waits for idle room.")
    if claim and claim.holds:
        sentences.append(_held(claim))
    elif demand.widening:
        wait = (demand.reach + 1) * state.config.scheduler.locality_wait
        sentences.append(f"It looks beyond its preferred nodes after {wait:g} s.")
    else:
        sentences += _ahead(entry)
    return " ".join(sentences)


def _held(claim: Claim) -> str:
    nodes = _some(dict.fromkeys(hold.spot.node.name for hold in claim.holds))
    if claim.right is Right.RESERVATION:
        return f"Room is reserved for it on {nodes}" + (
            ", until time limits free it." if claim.starts < math.inf else "."
        )
    live = [victim for victim in claim.victims if not victim.released]
    if not live:
        return f"Room is held for it on {nodes}, where leases are ending."
    warned = sum(victim.deadline is not None for victim in live)
    owners = _some(dict.fromkeys(repr(victim.demand.app.id) for victim in live))
    how = f"{len(live) - warned} asked back, {warned} warned"
    return f"Room is held for it on {nodes}. It waits for {_count(len(live), 'lease')} of {owners} ({how})."


def _ahead(entry: Entry) -> list[str]:
    """Who is offered room first, at the highest level of the tree at which anyone is."""
    for share in entry.seat.path[1:]:
        assert share.parent is not None
        line = map(itemgetter(-1), share.parent.line())
        if before := list(iter(line.__next__, share)):
            if isinstance(share, QueueShare):
                return [f"Ahead of it: {_some(f'queue {queue.config.name!r}' for queue in before)}."]
            first = next(before[0].seats()).app
            others = f", and {len(before) - 1:,} more" if len(before) > 1 else ""
            return [f"Ahead of it in its queue: application {first.id!r} of {first.user!r}{others}."]
    first_entry = entry.seat.heads()[0]
    if first_entry.demand is entry.demand:
        return ["It is first in line."]
    return [f"Ahead of it in its application: a request that {_needs(first_entry)}."]


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3:,} more" if len(listed) > 3 else "")
