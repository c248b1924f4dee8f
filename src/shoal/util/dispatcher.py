"""The calls of an executor or a pool, from their submission to their futures' results.

A call waits here, where it can be cancelled for certain, until its crew has room. From then on it counts as running.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from functools import partial
from typing import Any

import shoal
from shoal.exceptions import ClusterError, TaskError
from shoal.util import crews
from shoal.util.calling import ONE, Exited, InitializerFailed, writable
from shoal.util.crews import Function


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


def _outcome(ref: Any) -> tuple[Any, Exception | None]:
    try:
        return shoal.get(ref), None
    except Exception as error:
        return None, error


class _Future(Future[Any]):
    """A thread that waits for a running call reads the reply itself, which saves two thread switches."""

    # While it runs: its ref, what is called with that, and how to withdraw the callback.
    watch: tuple[Any, Function, Callable[[], bool]] | None = None

    def result(self, timeout: float | None = None) -> Any:
        watch = self.watch
        if watch is None or self._done_callbacks or not (timeout is None or timeout > 0):  # type: ignore[attr-defined]
            return super().result(timeout)
        ref, on_done, withdraw = watch
        try:
            if withdraw():
                self.watch = None
                if shoal.wait([ref], timeout=timeout)[0]:
                    on_done(ref)
                else:
                    ref.add_done_callback(on_done)
                timeout = timeout and 0
        except ClusterError:
            on_done(ref)
        except BaseException:  # such as Ctrl-C, at any point
            ref.add_done_callback(on_done)
            raise
        return super().result(timeout)

    def settle(self, value: Any, error: BaseException | None) -> None:
        self.watch = None
        try:
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(_as_raised(error))
        except InvalidStateError:
            pass  # it was settled just before an interruption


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
            self._crew = crews.Tasks(limit, options)
        else:
            self._crew = crews.Processes(limit, initializer, tuple(initargs), calls_each, options)
        self.limit = self._crew.limit
        self._lock = threading.RLock()  # a generator that is collected under it may shut its executor down
        self._waiting: deque[tuple[_Future, Function, int, tuple[Any, ...], Mapping[str, Any]]] = deque()
        self._running: dict[_Future, Any] = {}  # with their refs
        self._unsettled: set[_Future] = set()  # until their callbacks have run
        self._closed = self._dismissed = False
        self._fault: BaseException | None = None  # why nothing more can run
        self._over = threading.Event()
        _open.add(self)

    def submit(
        self, function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], form: int = ONE
    ) -> Future[Any]:
        future = _Future()
        with self._lock:
            if self._fault:
                raise _broken(self._fault)
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._waiting.append((future, function, form, args, kwargs))
            self._unsettled.add(future)
            if len(self._waiting) > self.limit:
                return future  # the end of a running call will move the line
        self._advance()
        return future

    def _advance(self) -> None:
        """Start what there is room for."""
        while self._waiting:
            with self._lock:
                stuck = self._start_waiting()
            if stuck is None:
                return
            future, error = stuck
            if error is not None:
                future.settle(None, error)
            self._on_settled(future)
            if isinstance(error, KeyboardInterrupt):
                self._advance()
                raise error

    def _start_waiting(self) -> tuple[_Future, BaseException | None] | None:
        """Stops at a call that was cancelled or could not be started, and gives that."""
        crew, waiting, running = self._crew, self._waiting, self._running
        try:
            room = len(waiting) if self._fault else crew.room(len(running))
            if not self._fault and len(waiting) > room:
                for ref, ticket in crew.hire(len(waiting) - room):
                    ref.add_done_callback(partial(self._on_hired, ticket))
        except Exception as fault:
            self._fault, room = fault, len(waiting)
        while room > 0 and waiting:
            room -= 1
            future, function, form, args, kwargs = waiting.popleft()
            try:
                if not future.set_running_or_notify_cancel():
                    return future, None
                if self._fault:
                    return future, _broken(self._fault)
                named = {name: writable(value) for name, value in kwargs.items()} if kwargs else {}
                ref, ticket = crew.start(function, [form, *map(writable, args)], named)
                on_done = partial(self._on_done, future, ticket)
                withdraw = ref.add_done_callback(on_done)
                running[future] = ref
                future.watch = ref, on_done, withdraw
            except BaseException as error:
                return future, error
        return None

    def _on_hired(self, ticket: Any, ref: Any) -> None:
        _, error = _outcome(ref)
        with self._lock:
            self._crew.finish(ticket, error)
            if error and not self._dismissed:
                self._fault = self._fault or _as_raised(error)
        self._advance()

    def _on_done(self, future: _Future, ticket: Any, ref: Any) -> None:
        """After an interruption, this runs a second time."""
        value, error = _outcome(ref)
        with self._lock:
            if self._running.pop(future, None) is not None:
                self._crew.finish(ticket, error)
            # After `shoal.shutdown()`, the next call would start another cluster.
            if error is not None and (type(error) is ClusterError or isinstance(error, InitializerFailed)):
                self._fault = _as_raised(error)
            if not (self._running or self._waiting):
                self._crew.rest()
            due = self._waiting and (self._fault or self._crew.is_short(len(self._running)))
        if due:
            self._advance()
        future.settle(value, error)
        self._on_settled(future)

    def _on_settled(self, future: _Future | None) -> None:
        self._unsettled.discard(future)
        if self._closed and not self._unsettled:
            with self._lock:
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
            self._unsettled.discard(future)
        self._on_settled(None)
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
