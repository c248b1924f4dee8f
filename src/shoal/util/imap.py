"""A pool's `imap` and `imap_unordered`."""

from __future__ import annotations

import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, Self

from shoal.util.futures import failed
from shoal.util.loose import Pending
from shoal.util.pacing import CHUNKS_EACH, Window
from shoal.util.results import deadline_in, error_of, terminated

Send = Callable[[Any, bool], Pending]

# Seconds for which the taker lets the reader fill the window. Together they would trade the GIL for every call.
_HEAD_START = 0.005
_AHEAD = 16  # chunks for each process, beyond the results that have been taken


class Feed:
    """Reads the input on a thread, since that may block, and no further ahead than a window.

    `send` makes the call for a piece of it, and is told whether calls have been coming back quickly.
    """

    def __init__(
        self, source: Iterator[Any], send: Send, processes: int, ordered: bool, on_fed: Callable[[Feed], None]
    ) -> None:
        self._lock = threading.RLock()
        self._has_room, self._has_calls = threading.Condition(self._lock), threading.Condition(self._lock)
        self._calls: deque[Pending] = deque()  # that are done or, if order counts, all that have been made
        self._out: deque[float] = deque()  # when each call that has not been taken was made
        self._window = Window(_AHEAD * processes)
        self._first = CHUNKS_EACH * processes
        self._lazy = self._reading = True
        self._paused = False  # whether the thread waits for room
        self._fresh = True  # whether it has begun to read since a result was last asked for
        self._ordered = ordered
        threading.Thread(target=self._read, args=(source, send, on_fed), name="shoal-imap", daemon=True).start()

    def _read(self, source: Iterator[Any], send: Send, on_fed: Callable[[Feed], None]) -> None:
        window = self._window
        size = self._first  # then the window's at each pause: chasing one that grows would leave no pauses
        try:
            for piece in source:
                self._add(send(piece, self._lazy and size > window.least))
                if len(self._out) >= size:
                    self._pause(_HEAD_START if size < window.least else None)
                    size = window.size
                if not self._reading:
                    break
        except Exception as error:
            self._add(failed(error))
        finally:
            self._stop()
            on_fed(self)

    def _pause(self, timeout: float | None) -> None:
        """The first is short, and only gives the first calls the time to prove quick."""
        with self._lock:
            self._paused = self._lazy and (timeout is not None or not self._wants_more())
            self._has_calls.notify_all()
            self._has_room.wait_for(lambda: not self._paused, timeout)
            self._paused = False

    def _wants_more(self) -> bool:
        return 2 * len(self._out) <= self._window.size

    def _add(self, call: Pending) -> None:
        self._out.append(monotonic())
        if self._ordered:
            self._offer(call)
        else:
            call.add_done_callback(self._offer)

    def _offer(self, call: Any) -> None:
        with self._lock:
            self._calls.append(call)
            if len(self._calls) == 1:
                self._has_calls.notify_all()

    def _resume(self) -> None:
        self._paused, self._fresh = False, True
        self._has_room.notify()

    def hurry(self) -> None:
        """Read all the rest, whether or not results are taken."""
        with self._lock:
            self._lazy = False
            self._resume()

    def cut_short(self) -> None:
        """Results that end early must not look complete."""
        if self._reading:
            self._add(failed(terminated()))
            self._stop()

    def _stop(self) -> None:
        with self._lock:
            self._reading = False
            self.hurry()
            self._has_calls.notify_all()

    def collect(self) -> None:
        """Once its calls have ended: read their results, which then no longer need the cluster."""
        with self._lock:
            calls = list(self._calls)
        for call in calls:
            error_of(call)

    def _can_take(self) -> bool:
        return bool(self._calls) or not (self._out or self._reading)

    def take(self, timeout: float | None) -> Any:
        """The result of the next call. Raises its error, or `StopIteration` at the end."""
        calls, deadline = self._calls, deadline_in(timeout)
        while True:
            with self._lock:
                if self._fresh and deadline is None:
                    self._fresh = False
                    self._has_calls.wait_for(lambda: self._paused or not self._reading, _HEAD_START)
                if not calls and not self._has_calls.wait_for(self._can_take, deadline and deadline - monotonic()):
                    raise multiprocessing.TimeoutError
                if not calls:
                    raise StopIteration
                call = calls[0]
            error = error_of(call, deadline)
            with self._lock:
                if calls and calls[0] is call:  # or else another thread has taken it
                    calls.popleft()
                    self._window.note(monotonic() - self._out.popleft())
                    if self._paused and self._wants_more():
                        self._resume()
                    if not (self._out or self._reading):
                        self._has_calls.notify_all()
                    break
        if error is not None:
            raise error
        return call.result()


class IMapIterator:
    def __init__(self, feed: Feed, chunked: bool) -> None:
        self._feed = feed
        self._chunked = chunked
        self._items: deque[Any] = deque()

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> Any:
        """After a call's error, it goes on with the next chunk."""
        if not self._chunked:
            return self._feed.take(timeout)
        if not self._items:
            self._items += self._feed.take(timeout)
        return self._items.popleft()

    __next__ = next
