"""What runs an executor's calls: tasks on any worker, or actors that the executor keeps to itself.

The dispatcher calls every method under its lock.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from time import monotonic
from typing import Any, Protocol

import shoal
from shoal.util import calling
from shoal.util.pacing import Window, capacity

Function = Callable[..., Any]

_FRESH = 1.0  # seconds for which the cluster's size is taken as known
_RETRIES = 3


class Crew(Protocol):
    def has_room(self, running: int) -> bool: ...

    def start(self, function: Function, arguments: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The ref of a call, and a ticket for `finish`. `arguments` begin with whether they are a chunk."""

    def finish(self, ticket: Any, error: BaseException | None) -> None: ...

    def hire(self, waiting: int) -> list[tuple[Any, Any]]:
        """Make room for calls that wait. Gives refs and tickets, to `finish` as if they were calls."""

    def dismiss(self, running: list[Any]) -> None:
        """End all processes of its own, and these calls."""


class Tasks:
    """Calls beyond `limit` are handed over only while the cluster is too small to run more than that at once."""

    def __init__(self, limit: int, bounded: bool, options: Mapping[str, Any]) -> None:
        self._limit = limit
        self._options = options
        self._window = Window(2 * limit)
        self._may_queue = True
        self._known_until = 0.0 if bounded else float("inf")
        self._any = shoal.remote(**options)(calling.call)
        self._settled = lru_cache(maxsize=256)(lambda function: shoal.remote(**options)(calling.Task(function)))

    def has_room(self, running: int) -> bool:
        if running < self._limit:
            if not running:
                self._window.size = self._window.least  # the last burst says nothing about the next
            return True
        if monotonic() > self._known_until:
            most = capacity(self._options)
            self._may_queue = most is not None and most <= self._limit
            self._known_until = monotonic() + _FRESH
        return self._may_queue and running < self._window.size

    def start(self, function: Function, arguments: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        began = monotonic()
        if calling.is_settled(function):
            return self._settled(function).remote(*arguments, **kwargs), began
        return self._any.remote(shoal.Writable(function), *arguments, **kwargs), began

    def finish(self, ticket: Any, error: BaseException | None) -> None:
        self._window.note(monotonic() - ticket)

    def hire(self, waiting: int) -> list[tuple[Any, Any]]:
        return []

    def dismiss(self, running: list[Any]) -> None:
        self._settled.cache_clear()
        for ref in reversed(running):  # newest first, lest one start in the place of another that was just killed
            shoal.cancel(ref, force=True)


def _pack(function: object) -> shoal.Writable:
    return shoal.Writable(calling.with_main(function, sys.modules["__main__"]))


class Processes:
    """Each actor has one call at a time, so that none waits behind a slow one while another actor is free."""

    def __init__(
        self,
        limit: int,
        initializer: Function | None,
        initargs: tuple[Any, ...],
        calls_each: int | None,
        options: Mapping[str, Any],
    ) -> None:
        options = {"scheduling_strategy": "SPREAD", **options}
        retries = options.pop("max_retries", _RETRIES)
        self._class = shoal.remote(calling.Process).options(
            **{"max_restarts": retries, "max_task_retries": retries, **options}
        )
        self._limit = limit
        self._calls_each = calls_each
        self._start = shoal.put(_pack((initializer, initargs)))
        self._settled = lru_cache(maxsize=256)(lambda function: [shoal.put(_pack(function))])
        self._served: dict[Any, int] = {}  # calls by actor, for all that live; -1 until it is ready
        self._idle: list[Any] = []
        self._starting = 0

    def has_room(self, running: int) -> bool:
        return bool(self._idle)

    def start(self, function: Function, arguments: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        sent = self._settled(function) if calling.is_settled(function) else _pack(function)
        return self._idle[-1].call.remote(sent, *arguments, **kwargs), self._idle.pop()

    def finish(self, ticket: Any, error: BaseException | None) -> None:
        if ticket not in self._served:
            return
        self._served[ticket] += 1
        self._starting -= self._served[ticket] == 0
        if self._served[ticket] == self._calls_each or type(error) is shoal.exceptions.ActorDiedError:
            del self._served[ticket]  # it ends with its last handle
        else:
            self._idle.append(ticket)

    def hire(self, waiting: int) -> list[tuple[Any, Any]]:
        hired = []
        while self._starting < waiting and len(self._served) < self._limit:
            actor = self._class.remote(self._start)
            self._served[actor] = -1
            self._starting += 1
            hired.append((actor.ready.remote(), actor))
        return hired

    def dismiss(self, running: list[Any]) -> None:
        actors, self._served, self._idle = self._served, {}, []
        self._settled.cache_clear()
        del self._start
        for actor in actors:
            shoal.kill(actor)
