"""The scheduler's public face."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from shoal.model.config import Config
from shoal.model.nodes import NodeSpec
from shoal.model.placement import Strategy
from shoal.model.resources import Resources
from shoal.scheduler.types import Action, Lease, QueueUsage, Request


class Scheduler:
    leases: Mapping[int, Lease]  # every lease that has not been released

    def __init__(self, config: Config, first_lease_id: int = 1) -> None:
        raise NotImplementedError

    def reload(self, config: Config, now: float) -> None:
        """Apply a configuration whole, or raise `ConfigError` and change nothing."""
        raise NotImplementedError

    def add_node(self, spec: NodeSpec, now: float) -> None:
        """Offer a node's room."""
        raise NotImplementedError

    def remove_node(self, name: str, now: float) -> list[Lease]:
        """Forget a node. Its leases, which are returned, have ended. Bookings there wait for another node."""
        raise NotImplementedError

    def add_application(
        self, id: str, user: str, groups: Sequence[str], queue: str | None, priority: int, now: float
    ) -> str:
        """Admit an application and give its queue's full name, or raise `AdmissionError`."""
        raise NotImplementedError

    def remove_application(self, id: str, now: float) -> list[Lease]:
        """Withdraw its requests. Its leases, which are returned, keep their room until each is released."""
        raise NotImplementedError

    def submit(self, request: Request, count: int, now: float, wait_if_infeasible: bool = False) -> None:
        """Ask for `count` leases, or raise `InfeasibleError`. The request stays registered until it is withdrawn."""
        raise NotImplementedError

    def submit_gang(
        self,
        request: Request,
        bundles: Sequence[Resources],
        strategy: Strategy,
        now: float,
        wait_if_infeasible: bool = False,
    ) -> None:
        """Ask for one lease for each bundle, all or none. `set_count(id, 1)` asks for the whole gang again."""
        raise NotImplementedError

    def book(self, request: Request, now: float) -> str:
        """Promise one lease and name its node, or raise `InfeasibleError`. A later pass grants it."""
        raise NotImplementedError

    def set_count(self, request_id: Hashable, count: int, now: float) -> None:
        """Say how many further leases a request wants. Each grant lowers that by one. An unknown id is ignored."""
        raise NotImplementedError

    def withdraw(self, request_id: Hashable) -> None:
        """Forget a request. Its leases go on. An unknown id is ignored."""
        raise NotImplementedError

    def release(self, lease_id: int, now: float) -> None:
        """Free a lease's room. An unknown id is ignored."""
        raise NotImplementedError

    def set_blocked(self, lease_id: int, blocked: bool, now: float) -> None:
        """While a lease is blocked, its CPUs are sublet to its own application on that node."""
        raise NotImplementedError

    def schedule(self, now: float) -> list[Action]:
        """Run one pass. Call it after any batch of events, and at `next_deadline`."""
        raise NotImplementedError

    def next_deadline(self) -> float | None:
        """When to call `schedule` if no event comes first."""
        raise NotImplementedError

    def reason(self, request_id: Hashable) -> str:
        """Why a request waits, as of the last pass; empty if it does not wait."""
        raise NotImplementedError

    def capacity(self, node: str | None = None) -> Resources:
        """What one node has, or all."""
        raise NotImplementedError

    def available(self, node: str | None = None, app: str | None = None) -> Resources:
        """What is free on one node, or on all, with the CPUs that `app` may sublet."""
        raise NotImplementedError

    def usage(self, partition: str = "") -> list[QueueUsage]:
        """Each queue's use against its guarantee, parents first."""
        raise NotImplementedError

    def fits_without(self, request_id: Hashable, lease_ids: Iterable[int]) -> bool:
        """Could the request fit on some node if only these leases remained, their CPUs not counted?"""
        raise NotImplementedError

    def check(self) -> None:
        """Raise `AssertionError` if an invariant is broken."""
        raise NotImplementedError
