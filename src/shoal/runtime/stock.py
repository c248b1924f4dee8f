"""Asks the agent for ranges of shared memory: several at a time, while values of one size follow each other.

A question costs more than copying a few hundred kilobytes does. The ranges that are left over are ordinary blobs that
only this process holds, so they go with it, and otherwise after a moment.
"""

from collections import deque

from shoal.client.session import Session
from shoal.model.messages.objects import Allocate
from shoal.runtime.objects import Objects, Ref
from shoal.wire.reactor import Timer

_MOST_BYTES = 2**21  # in one question
_KEEP = 0.05


class Stock:
    """From any thread, outside `reactor.run`."""

    def __init__(self, session: Session, objects: Objects) -> None:
        self._session = session
        self._objects = objects
        # Replaced as a whole, so that it needs no lock: a size, how many were last asked for, and what is left.
        self._shelf: tuple[int, int, deque[tuple[Ref, int | None]]] = 0, 0, deque()
        self._timer = Timer(session.reactor, self._clear)

    def take(self, size: int) -> tuple[Ref, int | None]:
        """A new blob, and its offset in the arena or None for disk."""
        stocked, count, left = self._shelf
        if stocked == size and not self._session.lost:
            try:
                return left.popleft()
            except IndexError:
                count = max(1, min(2 * count, _MOST_BYTES // size))
        else:
            count = 1
        left.clear()
        blobs = [self._objects.new_shared() for _ in range(count)]
        self._objects.sweep()  # what has just been dropped is the best place to write
        offsets = self._session.ask(Allocate([blob.binary() for blob in blobs], size), list[int | None])
        first, *rest = zip(blobs, offsets, strict=True)
        self._shelf = size, count, deque(each for each in rest if each[1] is not None)
        if rest:
            self._session.reactor.run(self._timer.arm, _KEEP)
        return first

    def _clear(self) -> None:
        if self._shelf[2]:  # it asked for too many, so it begins again with one
            self._shelf = 0, 0, deque()
