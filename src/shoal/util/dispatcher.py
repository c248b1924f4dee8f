"""The calls of an executor or a pool, from their submission to their futures' results.

A call waits here, where it can be cancelled for certain, until its crew has room. From then on it counts as running.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from typing import Any

import shoal
from shoal.exceptions import ClusterError, TaskError
from shoal.util import crews
from shoal.util.calling import Exited, InitializerFailed, writable
from shoal.util.crews import Function
from shoal.util.pacing import capacity, parallelism

_Waiting = tuple[Future[Any], Function, bool, tuple[Any, ...], Mapping[str, Any]]


class RemoteTraceback(Exception):
    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


def _as_raised(error: BaseException) -> BaseException:
    """The call's own exception, with its traceback as the cause, as process pools give it."""
    if not isinstance(error, TaskError) or error.cause is None:
        return error
    raised: BaseException = error.cause.args[0] if type(error.cause) is Exited else error.cause
    raised.__cause__ = RemoteTraceback(error.traceback_str)
    return raised


def _broken(reason: BaseException) -> BrokenExecutor:
    from concurrent.futures.process import BrokenProcessPool  # slow to import

    error = BrokenProcessPool(f"No more calls can run here. {reason}")
    error.__cause__ = reason
    return error


class Dispatcher:
    """Futures are settled only outside the lock, since their callbacks take locks of their own and submit more."""

    def __init__(
        self,
        limit: int | None,
        initializer: Function | None,
        initargs: Iterable[Any],
        calls_each: int | None,
        options: Mapping[str, Any],
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if "num_returns" in options:
            raise ValueError("Each call here has one result, so num_returns cannot be set.")
        options = {name: value for name, value in options.items() if value is not None}
        self._crew: crews.Crew
        if initializer is None and calls_each is None:
            shoal.remote(**options)(print)  # checks them
            most = None if limit else capacity(options)
            self.limit = limit or most or parallelism(options)
            self._crew = crews.Tasks(self.limit, most is None, options)
        else:
            self.limit = limit or parallelism(options)
            self._crew = crews.Processes(self.limit, initializer, tuple(initargs), calls_each, options)
        self._lock = threading.RLock()  # a generator that is collected under it may shut its executor down
        self._waiting: deque[_Waiting] = deque()
        self._running: dict[Future[Any], Any] = {}  # with their refs
        self._unsettled = 0  # until their callbacks have run
        self._closed = self._dismissed = False
        self._fault: BaseException | None = None  # why nothing more can run
        self._over = threading.Event()
        _open.add(self)

    def submit(
        self, function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], chunked: bool = False
    ) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._fault:
                raise _broken(self._fault)
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._unsettled += 1
            self._waiting.append((future, function, chunked, args, kwargs))
            if len(self._waiting) > self.limit:
                return future  # the end of a running call will move the line
        self._advance()
        return future

    def _advance(self) -> None:
        """Start what there is room for."""
        crew, waiting = self._crew, self._waiting
        while waiting:
            future = ref = error = None
            hired = []
            with self._lock:
                if not waiting:
                    return
                try:
                    if self._fault or crew.has_room(len(self._running)):
                        future, function, chunked, args, kwargs = waiting.popleft()
                    else:
                        hired = crew.hire(len(waiting))
                except Exception as fault:
                    self._fault = fault
                    continue
                try:
                    if future and future.set_running_or_notify_cancel():
                        if self._fault:
                            raise _broken(self._fault)
                        named = {name: writable(value) for name, value in kwargs.items()} if kwargs else {}
                        ref, ticket = crew.start(function, [chunked, *map(writable, args)], named)
                        self._running[future] = ref
                except BaseException as failure:
                    error = failure
            if future is None:
                for ref, ticket in hired:
                    self._watch(ref, partial(self._on_hired, ticket))
                return
            if ref is not None:
                self._watch(ref, partial(self._on_done, future, ticket))
                continue
            if error is not None:
                future.set_exception(error)
            self._count_settled(1)
            if isinstance(error, KeyboardInterrupt):
                self._advance()
                raise error

    @staticmethod
    def _watch(ref: Any, callback: Function) -> None:
        try:
            outcome = ref.future()
        except ClusterError as error:
            outcome = Future()
            outcome.set_exception(error)
        outcome.add_done_callback(callback)

    def _on_hired(self, ticket: Any, outcome: Future[Any]) -> None:
        error = outcome.exception()
        with self._lock:
            self._crew.finish(ticket, error)
            if error and not self._dismissed:
                self._fault = self._fault or _as_raised(error)
        self._advance()

    def _on_done(self, future: Future[Any], ticket: Any, outcome: Future[Any]) -> None:
        error = outcome.exception()
        with self._lock:
            del self._running[future]
            self._crew.finish(ticket, error)
            # After `shoal.shutdown()`, the next call would start another cluster.
            if type(error) is ClusterError or isinstance(error, InitializerFailed):
                self._fault = _as_raised(error)
            elif self._waiting and not shoal.is_initialized():
                self._fault = ClusterError("Shoal has been shut down.")
        self._advance()
        if error is None:
            future.set_result(outcome.result())
        else:
            future.set_exception(_as_raised(error))
        self._count_settled(1)

    def _count_settled(self, count: int) -> None:
        with self._lock:
            self._unsettled -= count
            if self._closed and not self._unsettled:
                self._dismiss()
                self._over.set()

    def _dismiss(self) -> None:
        if not self._dismissed:
            self._dismissed = True
            with contextlib.suppress(ClusterError):
                self._crew.dismiss(list(self._running.values()))

    def close(self, *, cancel: bool = False, kill: bool = False) -> None:
        """Take no more calls. `cancel` drops those that wait, and `kill` ends those that run as well."""
        dropped = []
        with self._lock:
            self._closed = True
            while self._waiting and (cancel or kill):
                dropped.append(self._waiting.popleft()[0])
            if kill:
                self._dismiss()
        for future in dropped:
            future.cancel()
            future.set_running_or_notify_cancel()
        self._count_settled(len(dropped))
        self._advance()  # in case Ctrl-C cut a submission short

    def join(self) -> None:
        """After `close`."""
        self._over.wait()

    def finish_at_exit(self) -> None:
        """Have the program wait for these calls before it exits."""
        _awaited.add(self)


_open: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_awaited: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def _at_exit() -> None:
    for dispatcher in list(_awaited):
        dispatcher.close()
        dispatcher.join()
    for dispatcher in list(_open):
        dispatcher.close(cancel=True)


threading._register_atexit(_at_exit)  # type: ignore[attr-defined]  # as process pools do: threads can still start then
os.register_at_fork(after_in_child=_open.clear)
os.register_at_fork(after_in_child=_awaited.clear)
