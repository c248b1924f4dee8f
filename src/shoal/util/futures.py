"""The futures of an executor or a pool, and the thread that runs their callbacks."""

from __future__ import annotations

import threading
import traceback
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


class CallFuture(Future[Any]):
    """A thread that waits for a running call reads the reply itself, which saves two thread switches."""

    # While it runs: its ref, what is called with that, and how to withdraw the callback.
    watch: tuple[Any, Callable[[Any], None], Callable[[], bool]] | None = None

    def result(self, timeout: float | None = None) -> Any:
        watch = self.watch
        if watch is None or not (timeout is None or timeout > 0):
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
        return bool(self._done_callbacks)  # type: ignore[attr-defined]

    def _invoke_callbacks(self) -> None:
        if self.cancelled():
            self.call_back()

    def call_back(self) -> None:
        try:
            super()._invoke_callbacks()  # type: ignore[misc]
        finally:
            self._done_callbacks.clear()  # type: ignore[attr-defined]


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
