"""The results of a pool's `apply_async` and `map_async`."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from time import monotonic
from typing import Any

import shoal
from shoal.util.futures import CallFuture
from shoal.util.loose import Pending

Callback = Callable[[Any], object] | None


def terminated() -> BaseException:
    return shoal.exceptions.TaskCancelledError("The pool was terminated.")


def error_of(call: Pending, deadline: float | None = None) -> BaseException | None:
    """Waits for the call to end, and raises the `TimeoutError` of `multiprocessing` if it does not."""
    try:
        timeout = None if deadline is None else max(0.0, deadline - monotonic())
        return call.exception(call.poll(timeout) if type(call) is CallFuture else timeout)
    except CancelledError:
        return terminated()
    except TimeoutError:
        if deadline is None:
            raise  # an alarm's
        raise multiprocessing.TimeoutError from None


def deadline_in(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout


class AsyncResult:
    """Of one call or, if `chunked`, of calls that each give a list. It is ready once all of them have ended."""

    def __init__(self, calls: Sequence[Pending], chunked: bool = False) -> None:
        self._calls = calls
        self._chunked = chunked
        self._joined: list[Any] | None = None

    def ready(self) -> bool:
        return all(call.done() for call in reversed(self._calls))

    def _error(self, timeout: float | None) -> BaseException | None:
        deadline = deadline_in(timeout)
        errors = [error for call in self._calls if (error := error_of(call, deadline)) is not None]
        return errors[0] if errors else None

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error(None) is None

    def wait(self, timeout: float | None = None) -> None:
        with contextlib.suppress(multiprocessing.TimeoutError):
            self._error(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if (error := self._error(timeout)) is not None:
            raise error
        if not self._chunked:
            return self._calls[0].result()
        if self._joined is None:
            self._joined = _join(call.result() for call in self._calls)
        return self._joined


def _join(chunks: Iterable[list[Any]]) -> list[Any]:
    joined = []
    for chunk in chunks:
        joined += chunk
    return joined


def with_callbacks(calls: list[Pending], chunked: bool, callback: Callback, error_callback: Callback) -> AsyncResult:
    """Ready once all the calls have ended and a callback has run."""
    result = AsyncResult(calls, chunked)
    if not calls:
        return result
    told: Future[Any] = Future()
    ended = itertools.count(1)

    def on_done(_: object) -> None:
        if next(ended) < len(calls):
            return
        value: Any
        settle: Callable[[Any], None]
        if (error := result._error(None)) is not None:
            value, tell, settle = error, error_callback, told.set_exception
        else:
            value, tell, settle = result.get(), callback, told.set_result
        try:
            if tell:
                tell(value)
        finally:
            settle(value)

    for call in calls:
        call.add_done_callback(on_done)
    return AsyncResult([told])
