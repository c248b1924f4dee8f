"""`multiprocessing.Pool` on the cluster, with the further arguments of Ray's."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from multiprocessing import JoinableQueue, TimeoutError
from time import monotonic
from typing import Any, NoReturn, Self

import shoal
from shoal.util.calling import EACH, STARRED, chunks
from shoal.util.crews import Function
from shoal.util.dispatcher import Dispatcher
from shoal.util.pacing import Window

__all__ = ["AsyncResult", "JoinableQueue", "Pool", "TimeoutError"]

Callback = Callable[[Any], object] | None

_CHUNKS_EACH = 4  # of a map, for each process
_AHEAD = 16  # chunks of an imap for each process, beyond the results that have been taken


def _terminated() -> BaseException:
    return shoal.exceptions.TaskCancelledError("The pool was terminated.")


def _error_of(future: Future[Any]) -> BaseException | None:
    return _terminated() if future.cancelled() else future.exception()


def _check_chunksize(chunksize: int) -> int:
    if operator.index(chunksize) < 1:
        raise ValueError(f"Chunksize must be 1+, not {chunksize}")
    return chunksize


def _joined(futures: list[Future[Any]], chunked: bool, callback: Callback, error_callback: Callback) -> Future[Any]:
    """Done once all the calls have ended and a callback has run."""
    joined: Future[Any] = Future()
    errors: list[BaseException] = []
    ended = itertools.count(1)

    def on_done(future: Future[Any]) -> None:
        if (error := _error_of(future)) is not None:
            errors.append(error)
        if next(ended) < len(futures):
            return
        value: Any
        settle: Callable[[Any], None]
        if errors:
            value, tell, settle = errors[0], error_callback, joined.set_exception
        else:
            value = list(itertools.chain.from_iterable(map(Future.result, futures))) if chunked else future.result()
            tell, settle = callback, joined.set_result
        futures.clear()  # they refer to this function
        try:
            if tell:
                tell(value)
        finally:
            settle(value)

    if not futures:
        joined.set_result([])
    for future in list(futures):
        future.add_done_callback(on_done)
    return joined


class AsyncResult:
    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def ready(self) -> bool:
        return self._future.done()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return _error_of(self._future) is None

    def wait(self, timeout: float | None = None) -> None:
        with contextlib.suppress(builtins.TimeoutError, CancelledError):
            self._future.exception(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if timeout is not None:
            self.wait(timeout)
            if not self.ready():
                raise TimeoutError
        try:
            return self._future.result()
        except CancelledError as error:
            raise _error_of(self._future) or error from None


class _Feed:
    """Reads the input of an imap on a thread, since that may block, and no further ahead than a window."""

    def __init__(self, pool: Pool, function: Function, source: Iterator[list[Any]], ordered: bool) -> None:
        self.changed = threading.Condition()
        self.futures: deque[Future[Any]] = deque()  # that are done or, if order counts, all that have been submitted
        self._out: deque[float] = deque()  # when each chunk that has not been taken was submitted
        self._window = Window(_AHEAD * pool._calls.limit)
        self.lazy = self.reading = True
        self._ordered = ordered
        threading.Thread(target=self._read, args=(pool, function, source), name="shoal-imap", daemon=True).start()

    def _read(self, pool: Pool, function: Function, source: Iterator[list[Any]]) -> None:
        try:
            for chunk in source:
                self._add(pool._calls.submit(function, (chunk,), {}, EACH))
                if len(self._out) >= self._window.size:
                    with self.changed:
                        self.changed.wait_for(lambda: self.wants_more() or not self.lazy)
                if not self.reading:
                    break
        except Exception as error:
            self._fail(error)
        finally:
            self.stop()
            pool._on_fed(self)

    def _fail(self, error: BaseException) -> None:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        self._add(failed)

    def cut_short(self) -> None:
        """Results that end early must not look complete."""
        if self.reading:
            self._fail(_terminated())
            self.stop()

    def wants_more(self) -> bool:
        return 2 * len(self._out) <= self._window.size

    def _add(self, future: Future[Any]) -> None:
        with self.changed:
            self._out.append(monotonic())
            if self._ordered:
                self.futures.append(future)
        future.add_done_callback(self._on_done)

    def _on_done(self, future: Future[Any]) -> None:
        with self.changed:
            if not self._ordered:
                self.futures.append(future)
            self.changed.notify_all()

    def hurry(self) -> None:
        """Read all the rest, whether or not results are taken."""
        with self.changed:
            self.lazy = False
            self.changed.notify_all()

    def stop(self) -> None:
        self.reading = False
        self.hurry()

    def _can_take(self) -> bool:
        return self.futures[0].done() if self.futures else not (self._out or self.reading)

    def take(self, timeout: float | None) -> Future[Any] | None:
        """The next chunk, or None at the end."""
        with self.changed:
            if not self.changed.wait_for(self._can_take, timeout):
                raise TimeoutError
            if not self.futures:
                return None
            self._window.note(monotonic() - self._out.popleft())
            if self.wants_more():
                self.changed.notify_all()
            return self.futures.popleft()


class IMapIterator:
    def __init__(self, feed: _Feed) -> None:
        self._feed = feed
        self._items: deque[Any] = deque()

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> Any:
        """After a call's error, it goes on with the next chunk."""
        if not self._items:
            future = self._feed.take(timeout)
            if future is None:
                raise StopIteration
            if (error := _error_of(future)) is not None:
                raise error
            self._items += future.result()
        return self._items.popleft()

    __next__ = next


class Pool:
    """`processes` limits the calls at once, and `ray_remote_args` are options, as for `shoal.Executor`."""

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] | None = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        ray_address: str | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
    ) -> None:
        if processes is not None and operator.index(processes) < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and (not isinstance(maxtasksperchild, int) or maxtasksperchild < 1):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if ray_address:
            shoal.init(ray_address, ignore_reinit_error=True)
        self._calls = Dispatcher(processes, initializer, initargs or (), maxtasksperchild, ray_remote_args or {})
        self._processes = self._calls.limit  # Dask and others read it
        self._feeds: set[_Feed] = set()
        self._lock = threading.Lock()
        self._closed = False

    def _check_running(self) -> None:
        if self._closed:
            raise ValueError("Pool not running")

    def apply(self, func: Function, args: Any = (), kwds: Any = None, *, kwargs: Any = None) -> Any:
        return self.apply_async(func, args, kwds, kwargs=kwargs).get()

    def apply_async(
        self,
        func: Function,
        args: Any = (),
        kwds: Any = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        kwargs: Any = None,
    ) -> AsyncResult:
        """`kwargs` is Ray's name for `kwds`."""
        self._check_running()
        future = self._calls.submit(func, () if args is None else tuple(args), kwds or kwargs or {})
        return AsyncResult(_joined([future], False, callback, error_callback) if callback or error_callback else future)

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self._map(func, iterable, EACH, chunksize, callback, error_callback)

    def starmap(self, func: Function, iterable: Iterable[Iterable[Any]], chunksize: int | None = None) -> Any:
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self._map(func, iterable, STARRED, chunksize, callback, error_callback)

    def _map(
        self,
        func: Function,
        iterable: Iterable[Any],
        form: int,
        chunksize: int | None,
        callback: Callback,
        error_callback: Callback,
    ) -> AsyncResult:
        self._check_running()
        calls = list(iterable)
        size = -(-len(calls) // (_CHUNKS_EACH * self._processes)) if chunksize is None else chunksize
        batches = chunks(calls, _check_chunksize(size)) if calls else ()
        futures = [self._calls.submit(func, (batch,), {}, form) for batch in batches]
        return AsyncResult(_joined(futures, True, callback, error_callback))

    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> IMapIterator:
        """The input is read a bounded way ahead of the results that have been taken, or to its end after `close`."""
        return self._imap(func, iterable, chunksize, ordered=True)

    def imap_unordered(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> IMapIterator:
        return self._imap(func, iterable, chunksize, ordered=False)

    def _imap(self, func: Function, iterable: Iterable[Any], chunksize: int, ordered: bool) -> IMapIterator:
        source = chunks(iter(iterable), _check_chunksize(chunksize))
        with self._lock:
            self._check_running()
            feed = _Feed(self, func, source, ordered)
            self._feeds.add(feed)
        return IMapIterator(feed)

    def _on_fed(self, feed: _Feed | None) -> None:
        with self._lock:
            self._feeds -= {feed}
            over = self._closed and not self._feeds
        if over:
            self._calls.close()

    def _stop_taking(self) -> list[_Feed]:
        with self._lock:
            self._closed = True
            return list(self._feeds)

    def close(self) -> None:
        """Take no more work, and finish what there is."""
        for feed in self._stop_taking():
            feed.hurry()
        self._on_fed(None)

    def terminate(self) -> None:
        """Take no more work, and kill what there is."""
        for feed in self._stop_taking():
            feed.cut_short()
        self._calls.close(kill=True)

    def join(self) -> None:
        if not self._closed:
            raise ValueError("Pool is still running")
        self._calls.join()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")
