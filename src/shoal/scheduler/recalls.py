"""Telling the holders of task leases that somebody waits for not to keep them once idle."""

from itertools import islice

from shoal.scheduler.amounts import CPU
from shoal.scheduler.homes import whole
from shoal.scheduler.records import Entry, Tenancy
from shoal.scheduler.state import State

_CROWD = 32  # with more than this waiting, an idle lease is taken to be of use to somebody


def recall_idle(state: State) -> None:
    if newcomers := [entry for entry in state.newcomers if entry.place]:
        _recall(state, list(state.cached), newcomers)
    for tenancy in state.new_tasks:
        if waiting := tenancy.partition.waiting:
            _recall(state, [tenancy], list(islice(waiting, _CROWD + 1)))
        if twin := state.twins.get(tenancy.partition.name):
            _recall(state, [tenancy], list(islice(twin.waiting, _CROWD + 1)))
            if twin.lines.at_least(1) & tenancy.spot.node.bit:
                state.ask_back_when_idle(tenancy)
    state.newcomers.clear()
    state.new_tasks.clear()


def _recall(state: State, tenancies: list[Tenancy], waiting: list[Entry]) -> None:
    crowd = len(waiting) > _CROWD
    for tenancy in tenancies:
        if tenancy in state.cached and ((crowd and whole(tenancy).need) or any(_helps(tenancy, e) for e in waiting)):
            state.ask_back_when_idle(tenancy)


def _helps(tenancy: Tenancy, entry: Entry) -> bool:
    if entry.demand is tenancy.demand or tenancy.partition not in (entry.partition, entry.partition.host):
        return False
    shape, room = entry.shape, tenancy.spot.need
    if entry.seat is tenancy.seat:
        if shape.key.yields and entry.demand.request.depth < tenancy.lease.request.depth:
            return False
        room = {**whole(tenancy).need, CPU: 1} if tenancy.loans else whole(tenancy).need
    return not room.keys().isdisjoint(shape.need) and bool(
        shape.nodes & tenancy.spot.node.bit or entry.seat.leaf.capped
    )
