"""The scheduler's public face."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from shoal.model.config import Config
from shoal.model.errors import ConfigError, InfeasibleError
from shoal.model.nodes import NodeSpec
from shoal.model.placement import Strategy
from shoal.model.resources import Resources
from shoal.scheduler import past, queries
from shoal.scheduler.admission import Admission
from shoal.scheduler.amounts import resources_of
from shoal.scheduler.changes import apply_changes, ask_for_change
from shoal.scheduler.displacement import Displacer
from shoal.scheduler.entries import entries_for
from shoal.scheduler.growth import Growth
from shoal.scheduler.ledger import LeaseIds
from shoal.scheduler.lines import leave_line, stop_promotion
from shoal.scheduler.offers import Offers
from shoal.scheduler.opportunists import IdleOffers
from shoal.scheduler.partition import Partition
from shoal.scheduler.reasons import why_impossible, why_not_booked, why_not_opportunistic, why_waiting
from shoal.scheduler.reclaim import Reclaimer
from shoal.scheduler.records import Demand
from shoal.scheduler.rescue import Rescue, is_walled_in, rescue
from shoal.scheduler.rights import Booking
from shoal.scheduler.roster import Roster
from shoal.scheduler.shapes import Shape
from shoal.scheduler.state import State
from shoal.scheduler.types import Action, AskBack, Evict, Gang, GiveUp, Grant, Lease, PastUse, QueueUsage, Request


class Scheduler:
    """Events only record what happened. Decisions are made in `schedule`, so many events can share one pass."""

    def __init__(self, config: Config, first_lease_id: int = 1) -> None:
        self._state = State(config, Admission(config), {"": Partition("", config)}, LeaseIds(first_lease_id))
        self._offers = Offers(self._state, self._state.partitions)
        self._idle_offers = IdleOffers(self._state)
        self._displacer = Displacer(self._state)
        self._reclaimer = Reclaimer(self._state)
        self._roster = Roster(self._state, self._book)
        self.growth = Growth(self._state, self._current, self._roster)
        self.leases: Mapping[int, Lease] = self._state.leases  # every lease that has not been released

    @property
    def config(self) -> Config:
        return self._state.config

    def sibling(self, config: Config) -> "Scheduler":
        """Another scheduler, whose leases draw their ids from the same counter."""
        other = Scheduler(config)
        other._state.ids = self._state.ids
        return other

    def _current(self, now: float | None = None) -> State:
        if self._state.outdated:
            self._state.refresh(self._state.outdated_at if now is None else now)
        return self._state

    # The cluster

    def reload(self, config: Config, now: float) -> None:
        """Apply a configuration whole, or raise `ConfigError` and change nothing."""
        state = self._state
        busy = {app.queue for app in state.admission.apps.values()}
        busy.update(tenancy.demand.app.queue for tenancy in state.tenancies.values())
        busy.update(waiter.entry.demand.app.queue for waiter in state.queued.values())
        if lost := sorted(busy - {queue.name for queue in config.leaves}):
            raise ConfigError(
                f"Queue {lost[0]!r} still has work, so it cannot be removed or given children. "
                "Stop it, and reload again once it has drained."
            )
        state.change_half_life(config.scheduler.usage_half_life, now)
        state.config = state.admission.config = config
        state.refresh(now)
        self._start_applications(now)

    def add_node(self, spec: NodeSpec, now: float) -> None:
        """Add a node, or bring back one that is away, as `spec` now describes it. One that was draining still is."""
        self._roster.add(spec, now)

    def lose_node(self, name: str, now: float) -> list[Lease]:
        """Mark a node as away. Its leases, which are returned, have ended. Bookings there look for another node.

        Until it is removed, it still counts when judging whether a request is possible.
        """
        return self._roster.lose(self._state.nodes[name], now)

    def remove_node(self, name: str, now: float) -> list[Lease]:
        """Lose a node for good. Requests that this makes impossible are given up, unless they said to wait."""
        return self._roster.remove(self._state.nodes[name], now)

    def set_draining(self, name: str, draining: bool, now: float) -> None:
        """Nothing new is placed on a draining node. Its leases go on, but those of tasks are asked back."""
        self._roster.set_draining(self._state.nodes[name], draining, now)

    def set_unavailable_cards(self, node: str, places: Iterable[int], now: float) -> None:
        """Say which of a node's cards are in outside use now. They are not handed out; leases on them go on."""
        self._roster.bar_cards(self._state.nodes[node], places, now)

    # Applications

    def add_application(
        self,
        id: str,
        user: str,
        groups: Sequence[str],
        queue: str | None,
        priority: int,
        now: float,
        restored: bool = False,
    ) -> str:
        """Admit an application and give its queue's full name, or raise `AdmissionError`.

        One that is `restored` was admitted before a restart, and is refused only if its queue has gone.
        """
        return self._state.admission.add(id, user, groups, queue, priority, restored).queue

    def payer(self, application: str) -> tuple[str, str] | None:
        """The user and the queue of an application, unless it is unknown."""
        app = self._state.admission.apps.get(application)
        return app and (app.user, app.queue)

    def remove_application(self, id: str, now: float) -> list[Lease]:
        """Withdraw its requests. Its leases, which are returned, keep their room until each is released."""
        state = self._state
        app = state.admission.apps[id]
        for demand in [demand for member in app.family() for demand in member.demands.values()]:
            state.withdraw(demand)
        ids = sorted({id for member in app.family() for id in (*member.tenancies, *member.queued)})
        for lease_id in ids:
            self.expect_release(lease_id)
        state.admission.remove(app)
        self._start_applications(now)
        return [state.leases[lease_id] for lease_id in ids]

    def _start_applications(self, now: float) -> None:
        for app in self._state.admission.start_others(self._state.past_use):
            for demand in app.demands.values():
                if demand.count:
                    self._state.enrol(demand, now)

    # Requests

    def submit(self, request: Request, count: int, now: float, wait_if_infeasible: bool = False) -> None:
        """Ask for `count` leases, or raise `InfeasibleError`. The request stays registered until it is withdrawn."""
        self._register(request, (request.resources,), None, count, now, wait_if_infeasible)

    def submit_gang(
        self,
        request: Request,
        bundles: Sequence[Resources],
        strategy: Strategy,
        now: float,
        wait_if_infeasible: bool = False,
    ) -> None:
        """Ask for one lease for each bundle, all or none. `set_count(id, 1)` asks for the whole gang again."""
        if not bundles:
            raise ValueError("A gang needs at least one bundle.")
        self._register(request, tuple(bundles), Strategy(strategy), 1, now, wait_if_infeasible)

    def book(self, request: Request, now: float) -> str:
        """Promise one lease and name its node, or raise `InfeasibleError`. Room that tasks hold counts as free.

        A later pass grants the lease: on that node, unless another has room sooner. No node is named if the request
        waits for one from a pool.
        """
        demand = self._register(request, (request.resources,), None, 1, now, False, booked=True)
        if refusal := self._book(demand, now):
            self._state.withdraw(demand)
            raise InfeasibleError(refusal)
        return demand.claims[0].holds[0].spot.node.name if demand.claims else ""

    def _book(self, demand: Demand, now: float) -> str:
        """Hold room for a booked demand, or say why not."""
        state = self._current(now)
        planners = [Booking(state, entry, now) for entry in demand.entries]
        if any(map(self._reclaimer.claim, planners)):
            return ""
        for entry in (planner.entry for planner in planners if not (planner.refusal or planner.entry.partition.host)):
            if entry.shape.nodes & entry.partition.pool.outlook.prospects:
                return ""
        return why_not_booked(planners[0]) if planners else why_waiting(state, demand)

    def _register(
        self,
        request: Request,
        bundles: tuple[Resources, ...],
        strategy: Strategy | None,
        count: int,
        now: float,
        wait_if_infeasible: bool,
        booked: bool = False,
    ) -> Demand:
        state = self._current(now)
        if request.id in state.demands:
            raise ValueError(f"There is already a request {request.id!r}.")
        if count < 0:
            raise ValueError(f"A request cannot want {count} leases.")
        app = state.admission.apps[request.app].for_home(request.home)
        if request.time_limit is not None:
            if not 0 <= request.time_limit < math.inf:
                raise ValueError(f"A time limit must be a number of seconds or None, not {request.time_limit!r}.")
            if (most := state.config.by_name[app.queue].max_run_time) is not None and request.time_limit > most:
                raise InfeasibleError(
                    f"{request.name} has a time limit of {request.time_limit:g} s; queue {app.queue!r} allows "
                    f"{most:g} s. Ask for less time, or use another queue."
                )
        demand = Demand(request, app, bundles, strategy)
        if request.opportunistic and (refusal := why_not_opportunistic(state, demand)):
            raise InfeasibleError(refusal)
        demand.booked, demand.since = booked, now
        demand.waits, demand.vetted = wait_if_infeasible, state.removals
        entries = entries_for(state, demand, now)
        if not entries and not wait_if_infeasible:
            raise InfeasibleError(why_impossible(state, demand))
        state.demands[request.id] = app.demands[request.id] = demand
        state.want(demand, count, now, entries)
        return demand

    def set_count(self, request_id: Hashable, count: int, now: float) -> None:
        """Say how many further leases a request wants. Each grant lowers that by one. An unknown id is ignored."""
        if count < 0:
            raise ValueError(f"A request cannot want {count} leases.")
        demand = self._state.demands.get(request_id)
        while demand and len(demand.withheld) > count:
            self._state.cancel(next(reversed(demand.withheld)), now)
        if demand and demand.count != (count := count - len(demand.withheld)):
            again = demand.booked and not demand.count
            self._state.want(demand, count, now)
            if again:
                self._book(demand, now)

    def withdraw(self, request_id: Hashable) -> None:
        """Forget a request. Its leases go on. An unknown id is ignored."""
        if demand := self._state.demands.get(request_id):
            self._state.withdraw(demand)

    # Leases

    def release(self, lease_id: int, now: float) -> None:
        """Free a lease's room, or its place in a line. An unknown id is ignored."""
        state = self._state
        if waiter := state.queued.get(lease_id):
            node = waiter.node
            leave_line(state, waiter, now)
        elif (tenancy := state.tenancies.get(lease_id)) and not tenancy.withheld:
            node = tenancy.spot.node
            state.release(tenancy, now)
        else:
            return
        if node.draining:
            self._roster.on_release(node.host or node, now)

    def expect_release(self, lease_id: int) -> None:
        """Say that a lease's work is being ended, so that its room can be booked and nothing is evicted for it."""
        state = self._state
        if waiter := state.queued.get(lease_id):
            waiter.ending = True
            waiter.node.gain()
            stop_promotion(state, waiter, waiter.lease.start)
        elif lease_id in state.leases:
            state.expect_end(state.tenancies[lease_id])

    def promote(self, lease_id: int, now: float) -> None:
        """Make a lease guaranteed, once its queue's limits and its node's guaranteed room allow. `Changed` says when.

        One that was in a line then starts, with a `Grant`. An unknown id is ignored.
        """
        ask_for_change(self._state, lease_id, False, now)

    def demote(self, lease_id: int, now: float) -> None:
        """Make a lease opportunistic, or raise `InfeasibleError`. `Changed` says when. An unknown id is ignored."""
        ask_for_change(self._state, lease_id, True, now)

    def set_blocked(self, lease_id: int, blocked: bool, now: float) -> None:
        """While a lease is blocked, its CPUs are sublet to its own application on that node."""
        state = self._state
        tenancy = state.tenancies.get(lease_id)
        if tenancy and tenancy.blocked != blocked and not tenancy.withheld:
            state.unsettle(tenancy.spot.node)
            tenancy.blocked = blocked
            state.sublets.update(tenancy)
            state.stirred = True
            for hold in tenancy.spot.node.holds:
                state.ripe[hold.claim] = None

    # After a restart

    def adopt(self, leases: Sequence[Lease], now: float, gang: Gang | None = None) -> list[Lease]:
        """Take in leases that already run, and give those for which their node is away or has no room.

        An unknown request is registered with a count of 0. With `gang`, each lease is a member of such a gang, and
        joins those of its request that came before. Restate `set_blocked` afterwards. A known lease is left as it is.
        """
        return self._roster.adopt(leases, gang, now)

    def adopt_queued(self, lease: Lease, now: float, gang: Gang | None = None) -> bool:
        """Put an opportunistic lease back at the end of its node's line. False if it could never start there."""
        self._current(now)
        return not self._roster.adopt([lease], gang, now, queued=True)

    def past_usage(self, now: float) -> list[PastUse]:
        """Leases that still run are left out: they count in full when they end, also if they were adopted."""
        return past.save(self._state, now)

    def restore_usage(self, records: Iterable[PastUse], now: float) -> None:
        """Add records of `past_usage`, which fade from `now` on. Those of queues that have gone are ignored."""
        past.restore(self._state, records, now)

    # Decisions

    def schedule(self, now: float) -> list[Action]:
        """Run one pass. Call it after any batch of events, and at `next_deadline`."""
        state = self._current(now)
        state.first_untold = state.ids.next
        state.undone.clear()
        if state.actions:  # a booking asks leases back between passes, and some may have come back since
            asks = [ask for ask in state.actions if isinstance(ask, AskBack | Evict)]
            state.actions = [ask for ask in asks if ask.lease.id in state.leases]
        if state.hopeless:
            self._give_up_impossible()
        if state.time_limits.live and state.time_limits.next() <= now:
            for tenancy in state.time_limits.due(now):
                limit = tenancy.ends - tenancy.lease.start
                state.evict(tenancy, f"It reached its time limit of {limit:g} s.", preempted=False)
        if state.fall_backs.live and state.fall_backs.next() <= now:
            for demand in state.fall_backs.due(now):
                state.enrol(demand, now)
        for tenancy in state.sublets.surplus():
            state.ask_back(tenancy, now)
        if state.changes:
            apply_changes(state, True, now)
        self._offer(now)
        while self._give_up(now) | self._reclaimer.run(now):
            self._offer(now)
        if state.twins:
            queued = len(state.queued)
            self._displacer.run(now)
            if len(state.queued) < queued:  # a promoted lease has left its line
                self._idle_offers.run(now)
        if state.newcomers or state.new_tasks:
            self._reclaimer.recall_idle()
        for partition in state.layers():
            partition.sweep()
        actions, state.actions = state.actions, []
        return actions

    def _offer(self, now: float) -> None:
        state = self._state
        if state.unwanted:
            self._undo_grants(now)
        self._offers.run(now)
        if state.changes and apply_changes(state, False, now):
            self._offers.run(now)
        if state.twins:
            self._idle_offers.run(now)

    def _undo_grants(self, now: float) -> None:
        """Work whose room is claimed before it has been told to start is not started at all."""
        state = self._state
        undone: set[int] = set()
        for tenancy in state.unwanted:
            if not tenancy.released:
                undone.update(mate.lease.id for mate in tenancy.mates() if not mate.withheld)
                state.undone.add(tenancy.demand)
                state.retract(tenancy, now)
        state.unwanted.clear()
        state.actions = [act for act in state.actions if not (isinstance(act, Grant) and act.lease.id in undone)]

    def _give_up_impossible(self) -> None:
        state = self._state
        for demand in state.hopeless:
            if demand.count and not demand.entries:
                reason = f"A node that it needs was removed or replaced. {why_impossible(state, demand)}"
                state.actions.append(GiveUp(demand.request, reason))
                state.withdraw(demand)
        state.hopeless.clear()

    def _give_up(self, now: float) -> bool:
        state = self._state
        if not state.give_ups.live or state.give_ups.next() > now:
            return False
        censuses: dict[Shape, str] = {}
        # All are explained first: a withdrawal can lift the verdict on another.
        for demand, why in [(demand, why_waiting(state, demand, censuses)) for demand in state.give_ups.due(now)]:
            state.actions.append(GiveUp(demand.request, f"It waited {demand.request.max_wait:g} s. {why}"))
            state.withdraw(demand)
        return True

    def next_deadline(self) -> float | None:
        """When to call `schedule` if no event comes first."""
        state = self._state
        deadline = self._reclaimer.next_deadline()
        for timers in (state.time_limits, state.fall_backs, state.give_ups, state.reviews, state.displacements):
            if timers.live:
                deadline = min(deadline, timers.next())
        return deadline if deadline < math.inf else None

    # Jobs that wait for each other

    def wanted_by_jobs(self) -> list[Request]:
        """The requests with a home that are in line."""
        return [demand.request for app in self._state.asking_jobs for demand in app.demands.values() if demand.entries]

    def is_walled_in(self, request_id: Hashable, stuck: Collection[int], now: float) -> bool:
        """Whether only the end of some of these leases, or of what these jobs keep, could make room for it."""
        demand = self._current(now).demands.get(request_id)
        return demand is not None and is_walled_in(self._state, demand, stuck, now)

    def rescue(self, request_id: Hashable, stuck: Collection[int], now: float) -> Rescue:
        """Have the next pass evict the newest of these jobs that are in its way, and hold their room for it."""
        return rescue(self._current(now), self._state.demands[request_id], stuck, now, self._reclaimer.claim)

    # Queries

    def reason(self, request_id: Hashable) -> str:
        """Why a request waits after a pass; empty if it wants nothing or is unknown."""
        state = self._current()
        demand = state.demands.get(request_id)
        return why_waiting(state, demand) if demand and (demand.count or demand.withheld) else ""

    def capacity(self, node: str | None = None) -> Resources:
        """What one node has, or all that are not away."""
        return queries.capacity(self._state, node)

    def available(self, node: str | None = None, app: str | None = None, home: int = 0) -> Resources:
        """What is in no lease and can be handed out, on one node or on all, with what `app` and its `home` lend."""
        return queries.available(self._state, node, app, home)

    def usage(self, partition: str = "") -> list[QueueUsage]:
        """Each queue's use against its guarantee, parents first."""
        return queries.usage(self._current(), partition)

    def beside_home(self, lease: Lease) -> Resources:
        """What a lease holds, less what lies inside its job's own lease."""
        tenancy = self._state.tenancies.get(lease.id)
        return resources_of(tenancy.spot.need) if tenancy and tenancy.inside else lease.resources

    def borrowed(self) -> set[int]:
        """The leases by which their queues are above their guarantees, and guests."""
        return queries.borrowed(self._current())

    def fits_without(self, request_id: Hashable, lease_ids: Iterable[int]) -> bool:
        """Could the request fit on some node if only these leases remained, their CPUs not counted?"""
        state = self._current()
        return queries.fits_without(state, state.demands[request_id], lease_ids)

    def check(self) -> None:
        """Raise `AssertionError` if an invariant is broken."""
        from shoal.scheduler.invariants import check  # on use: most runs never check

        check(self._current())
