"""A pool's calls that nothing watches: whoever wants a result reads its ref, at a third of the cost of a future."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import shoal
from shoal.exceptions import ClusterError
from shoal.util.futures import as_raised, outcome_of


class Owner(Protocol):
    """Keeps each such call until it is known to have ended."""

    def release(self, ref: Any, error: BaseException | None) -> None: ...

    def watch(self, ref: Any) -> None:
        """Release it when it ends, since nobody may look at it."""


def _has_ended(ref: Any, timeout: float) -> bool:
    try:
        return bool(shoal.wait([ref], timeout=timeout)[0])
    except ClusterError:
        return True


class LooseCall:
    """Has what a pool needs of a future's methods."""

    __slots__ = ("_outcomes", "_owner", "_ref", "_watched")

    def __init__(self, owner: Owner, ref: Any) -> None:
        self._owner = owner
        self._ref = ref  # until its outcome is known
        self._outcomes: list[tuple[Any, BaseException | None]] = []  # if threads race, the first counts
        self._watched = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        ref = self._ref
        if ref is not None:
            if timeout is not None and not _has_ended(ref, timeout):
                self._watch(ref)  # so that a task which polls for it lends its CPUs
                raise TimeoutError
            value, error = outcome_of(ref)
            if error is not None and not _has_ended(ref, 0):
                raise error  # the wait's own, such as an alarm's
            self._outcomes.append((value, error if error is None else as_raised(error)))
            self._owner.release(ref, error)
            self._ref = None
        return self._outcomes[0][1]

    def result(self) -> Any:
        """After `exception` has given None."""
        return self._outcomes[0][0]

    def add_done_callback(self, callback: Callable[[LooseCall], object]) -> None:
        """Before its outcome is asked for. It runs on the thread that all refs share, so it must be quick."""
        try:
            self._ref.add_done_callback(lambda _: callback(self))
        except ClusterError:
            callback(self)

    def _watch(self, ref: Any) -> None:
        if not self._watched:
            self._watched = True
            self._owner.watch(ref)

    def __del__(self) -> None:
        if self._ref is not None:
            self._watch(self._ref)


Pending = Future[Any] | LooseCall
