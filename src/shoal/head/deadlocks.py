"""Finds tasks that hold what the work that they wait for needs.

A blocked task lends its CPUs but keeps all else. While such a task exists and some request cannot fit beside the
blocked tasks, the head asks their workers what they wait for, and follows the answers from process to process. Answers
are not simultaneous, so a deadlock counts only when two surveys in a row find the same waits stuck.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from shoal.head.actors import Actor, Actors
from shoal.head.cluster import Cluster
from shoal.head.pools import Pool, Pools
from shoal.model import ids
from shoal.model.messages.deadlocks import Blocker, Deadlocked, Explain, Explanation, Wait
from shoal.model.resources import Resources
from shoal.wire.codec import Sender

_INTERVAL = 0.1
_PATIENCE = 2.0  # a process that has not answered by then is taken to be making progress


@dataclass
class Survey:
    round: int
    leases: dict[bytes, int]  # the blocked ones, by worker
    unanswered: int = 0
    waits: dict[int, Wait] = field(default_factory=dict)  # by lease
    objects: dict[bytes, list[Blocker]] = field(default_factory=dict)


class Deadlocks:
    def __init__(self, cluster: Cluster, pools: Pools, actors: Actors) -> None:
        self._cluster = cluster
        self._rooms = cluster.rooms
        self._pools = pools
        self._actors = actors
        self._survey: Survey | None = None
        self._rounds = 0
        self._suspects: dict[int, int] = {}  # the serial of each wait that the last survey found stuck
        self.deadline: float | None = None
        self.handlers = {Explanation: self._on_explanation}

    def _keeps(self, lease: int) -> Resources | None:
        kept = replace(self._rooms.leases[lease].resources, cpus=0)
        return kept if kept != Resources() else None

    def tick(self) -> None:
        now = self._cluster.now
        if self.deadline is not None and now >= self.deadline:
            self.deadline = None
            if self._survey:
                self._conclude(self._survey)
            else:
                self._begin()
        if self.deadline is None and any(map(self._keeps, self._pools.lending.blocked)):
            self.deadline = now + _INTERVAL

    def _begin(self) -> None:
        blocked = set(self._pools.lending.blocked)
        requests: list[Pool | Actor] = [pool for pools in self._pools.by_holder.values() for pool in pools.values()]
        requests += self._actors.by_id.values()
        if not any(self._shut_out(request, blocked) for request in requests):
            return
        self._rounds += 1
        self._survey = Survey(self._rounds, {self._pools.workers[lease]: lease for lease in blocked})
        self.deadline = self._cluster.now + _PATIENCE
        for worker in self._survey.leases:
            self._ask(self._survey, worker, [])

    def _shut_out(self, request: Pool | Actor | None, holders: set[int]) -> bool:
        return request is not None and self._rooms.is_shut_out(request, holders)

    def _ask(self, survey: Survey, process: bytes, objects: list[bytes]) -> None:
        survey.unanswered += 1
        self._cluster.tell(process, Explain(survey.round, objects))

    def _on_explanation(self, sender: Sender, message: Explanation) -> None:
        survey = self._survey
        if survey is None or survey.round != message.round:
            return
        survey.unanswered -= 1
        lists = [blockers for _, blockers in message.objects]
        for object, blockers in message.objects:
            survey.objects[object] += [blocker for blocker in blockers if blocker.id != object]
        if message.wait and sender.process in survey.leases:
            survey.waits[survey.leases[sender.process]] = message.wait
            lists += [blockers for blockers, _ in message.wait.groups]
        new = {blocker.id for blockers in lists for blocker in blockers if blocker.kind == "object"}
        by_maker: dict[bytes, list[bytes]] = {}
        for object in new - survey.objects.keys():
            survey.objects[object] = []
            maker = object[ids.PROCESS]
            # Only a process that has asked for leases can have a call waiting for one. A program inherits the others.
            if maker not in self._pools.by_holder and (app := self._cluster.apps.get(object[ids.APP])):
                maker = app.driver or maker
            by_maker.setdefault(maker, []).append(object)
        for maker, objects in by_maker.items():
            self._ask(survey, maker, objects)
        if not survey.unanswered:
            self._conclude(survey)

    def _conclude(self, survey: Survey) -> None:
        self._survey = self.deadline = None
        stuck = {lease for lease in survey.waits if lease in self._pools.lending.blocked}
        while moving := {lease for lease in stuck if not self._is_stuck(survey, lease, stuck)}:
            stuck -= moving
        before, self._suspects = self._suspects, {lease: survey.waits[lease].serial for lease in stuck}
        holders = sorted(filter(self._keeps, stuck))
        if not holders or before != self._suspects:
            return
        named = "; ".join(
            f"{survey.waits[lease].title}() holds {self._keeps(lease)} on {self._rooms.leases[lease].node}"
            for lease in holders
        )
        text = (
            f"Deadlock: every holder is blocked, with no timeout, on work that needs what it holds: {named}. "
            "A blocked task lends only its CPUs. Return the ref instead of waiting for it, or ask for less."
        )
        # Failing one is enough to free its room, and the newest has the least to lose.
        self._cluster.tell(self._pools.workers[holders[-1]], Deadlocked(self._suspects[holders[-1]], text))

    def _is_stuck(self, survey: Survey, lease: int, stuck: set[int]) -> bool:
        wait = survey.waits[lease]
        return sum(count for blockers, count in wait.groups if self._any_stuck(survey, blockers, stuck)) > wait.slack

    def _any_stuck(self, survey: Survey, blockers: list[Blocker], stuck: set[int]) -> bool:
        todo, seen = list(blockers), set(blockers)
        while todo:
            blocker = todo.pop()
            if blocker.kind == "object":
                more = set(survey.objects.get(blocker.id, ())) - seen
                seen |= more
                todo += more
            elif blocker.lease in stuck or self._shut_out(self._request(blocker), stuck):
                return True
        return False

    def _request(self, blocker: Blocker) -> Pool | Actor | None:
        if blocker.need is not None:
            return self._pools.by_holder.get(blocker.id, {}).get(blocker.need)
        return self._actors.by_id.get(blocker.id)
