"""The futures of an executor or a pool, and the thread that runs their callbacks."""

from __future__ import annotations

import _thread
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from queue import Empty, SimpleQueue
from typing import Any

import shoal
from shoal.exceptions import ClusterError, TaskError
from shoal.util.calling import Exited

_LINGER = 0.5  # seconds for which an idle thread waits for more callbacks


class RemoteTraceback(Exception):
    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


def as_raised(error: BaseException) -> BaseException:
    """The call's own exception, with its traceback as the cause, as process pools give it."""
    if not isinstance(error, TaskError) or error.cause is None:
        return error
    raised: BaseException = error.cause.args[0] if type(error.cause) is Exited else error.cause
    raised.__cause__ = RemoteTraceback(error.traceback_str)
    return raised


def outcome_of(ref: Any) -> tuple[Any, BaseException | None]:
    """The value and the error of a call."""
    try:
        return shoal.get(ref), None
    except BaseException as error:  # unpickling can raise anything
        if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
            raise  # it may be a signal's, so the background thread tries again
        return None, error


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


class _Guard(_thread.RLock):  # type: ignore[misc]
    """What a future needs of a `threading.Condition`, which takes as long to make and enter as a call does to send."""

    _waiters: Any = ()
    notify = threading.Condition.notify

    def wait(self, timeout: float | None = None) -> bool:
        self._waiters = self._waiters or deque()
        return threading.Condition.wait(self, timeout)  # type: ignore[arg-type]

    def notify_all(self) -> None:
        if self._waiters:
            self.notify(len(self._waiters))  # type: ignore[misc]


class CallFuture(Future[Any]):
    """A thread that waits for a running call reads the reply itself, which saves two thread switches."""

    # While it runs: its ref, what is called with that, and how to withdraw the callback.
    watch: tuple[Any, Callable[[Any], None], Callable[[], bool]] | None = None

    def __init__(self) -> None:
        self._condition = _Guard()  # type: ignore[assignment]
        self._state, self._result, self._exception = "PENDING", None, None
        self._waiters = []
        self._done_callbacks: list[Callable[[CallFuture], object]] = []

    def result(self, timeout: float | None = None) -> Any:
        return super().result(self.poll(timeout) if self.watch else timeout)

    def poll(self, timeout: float | None) -> float | None:
        """Wait for the reply on this thread, if no other does. Gives how long is left to wait."""
        watch = self.watch
        if watch is None or not (timeout is None or timeout > 0):
            return timeout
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
        return timeout

    def settle(self, value: Any, error: BaseException | None) -> bool:
        """Gives whether it has callbacks, which are left for `call_back`."""
        self.watch = None
        try:
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(as_raised(error))
        except InvalidStateError:
            pass  # it was settled just before an interruption
        return bool(self._done_callbacks)

    def _invoke_callbacks(self) -> None:
        if self.cancelled():
            self.call_back()

    def call_back(self) -> None:
        try:
            super()._invoke_callbacks()  # type: ignore[misc]
        finally:
            self._done_callbacks.clear()


class Callbacks:
    """One executor's. As in a process pool, a callback that is slow, or that waits, holds up no other executor."""

    def __init__(self) -> None:
        self._due: SimpleQueue[tuple[CallFuture, Callable[[CallFuture], None]]] = SimpleQueue()
        self._serving = threading.Lock()

    def run(self, future: CallFuture, then: Callable[[CallFuture], None]) -> None:
        self._due.put((future, then))
        if not self._serving.locked():
            threading.Thread(target=self._serve, name="shoal-callbacks", daemon=True).start()

    def _serve(self) -> None:
        # The queue is looked at after the lock has been given up, so nothing is left in it with no thread.
        while not self._due.empty() and self._serving.acquire(blocking=False):
            while self._run_next():
                pass
            self._serving.release()

    def _run_next(self) -> bool:
        try:
            future, then = self._due.get(timeout=_LINGER)
        except Empty:
            return False
        try:
            future.call_back()
        except BaseException:
            traceback.print_exc()  # stopping would hang the other futures
        then(future)
        return True
