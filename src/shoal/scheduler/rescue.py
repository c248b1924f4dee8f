"""Jobs that each keep their room while they wait for work that needs another's.

The caller knows which leases are `stuck`: jobs whose programs wait, and blocked tasks. A stuck job keeps its actors and
placement groups too. All other leases are taken to end in time.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum
from itertools import chain

from shoal.scheduler.clearing import Price
from shoal.scheduler.nodes import Node, Part, Room
from shoal.scheduler.plans import Planner
from shoal.scheduler.records import Claim, Demand, Entry, Hold, Right, Tenancy
from shoal.scheduler.state import State


class Rescue(Enum):
    BEGUN = "begun"  # jobs are being evicted, and their room is held for the request
    LATER = "later"  # that will help only once work that is not stuck has ended
    NEVER = "never"  # the jobs in its way may not be run again


class _Prognosis(Planner):
    """Takes the stuck jobs that `may_go` allows, the newest first. With `patient`, what is not stuck ends by itself."""

    right = Right.BOOKING

    def __init__(
        self,
        state: State,
        entry: Entry,
        now: float,
        stuck: Collection[int],
        may_go: Callable[[Tenancy], bool],
        patient: bool = True,
    ) -> None:
        super().__init__(state, entry, now)
        self._stuck, self._may_go, self._patient = stuck, may_go, patient
        if patient:
            self.use = self.forecast.least  # what is promised will end too

    def keeper(self, tenancy: Tenancy) -> Tenancy | None:
        """The stuck job, or else task, that this lease cannot end before."""
        home = tenancy.demand.app.home()
        if tenancy.lease.id in self._stuck:
            return home if home and home.lease.id in self._stuck else tenancy
        return home if home and home.lease.id in self._stuck and not tenancy.yields else None

    def suspects(self) -> Iterable[Tenancy]:
        return chain(self.entry.partition.tasks, *self.entry.partition.others)

    def nodes(self, part: Part, among: int) -> Iterator[Node]:
        return self.entry.partition.fleet.each(among)

    def allowed(self) -> int:
        if not self._patient:
            return super().allowed()
        # A job may use its own lease on a draining node, and pools add nodes for guaranteed work.
        partition = self.entry.partition
        coming = 0 if partition.host else partition.fleet.outlook.prospects
        return super().allowed() | coming | (self.home.spot.node.bit if self.home else 0)

    def respects(self, hold: Hold) -> bool:
        return not self._patient and super().respects(hold)

    def room(self, node: Node) -> Room:
        room = super().room(node)
        for other in node.host.tenancies.values() if node.host and self._patient and not self.indoors else ():
            if self._may_go is _anyone or not self.keeper(other):  # opportunistic work has nothing evicted for it
                room.add(other.spot)
        return room

    def price(self, tenancy: Tenancy) -> Price | None:
        if keeper := self.keeper(tenancy):
            return (1, 1 / keeper.lease.id) if self._may_go(keeper) else None
        return (0, 0) if self._patient or tenancy.yields else None

    def company(self, tenancy: Tenancy) -> list[Tenancy]:
        if not (keeper := self.keeper(tenancy)):
            return [tenancy]
        inner = keeper.demand.app.inner.get(keeper.lease.id)
        return [*keeper.mates(), *(inner.tenancies.values() if inner else ())]


def _anyone(keeper: Tenancy) -> bool:
    return True


def _fits(state: State, demand: Demand, now: float, stuck: Collection[int], may_go: Callable[[Tenancy], bool]) -> bool:
    return any(_Prognosis(state, entry, now, stuck, may_go).plan() for entry in demand.entries)


def is_walled_in(state: State, demand: Demand, stuck: Collection[int], now: float) -> bool:
    """Whether it would find no room if all went but the stuck leases, and would if they went too."""
    if demand.widening or _fits(state, demand, now, stuck, lambda keeper: False):
        return False
    return _fits(state, demand, now, stuck, _anyone)


def rescue(
    state: State, demand: Demand, stuck: Collection[int], now: float, claim: Callable[[Planner], Claim | None]
) -> Rescue:
    """Evict stuck jobs for a request that is walled in."""
    home = demand.app.home()
    # A job gives way only to an older one, or to one that cannot. So one of them is never evicted, and they all end.
    oldest = home.lease.id if home and _can_run_again(home) else 0

    def may_go(keeper: Tenancy) -> bool:
        return keeper.lease.id > oldest and _can_run_again(keeper) and home not in keeper.mates()

    reason = "Jobs were each waiting for work that needs another's room, so it made way for one of them."
    for entry in demand.entries:
        planner = _Prognosis(state, entry, now, stuck, may_go, patient=False)
        if made := claim(planner):
            for victim in made.victims:
                if victim.demand.app.parent and planner.keeper(victim):
                    state.expect_end(victim)  # it ends with its job
                elif not victim.yields:
                    state.evict(victim, reason, preempted=True)
            return Rescue.BEGUN
    return Rescue.LATER if _fits(state, demand, now, stuck, may_go) else Rescue.NEVER


def _can_run_again(tenancy: Tenancy) -> bool:
    request = tenancy.lease.request
    return request.preemptible and request.restartable and not tenancy.yields
