"""Hands out ranges of an arena, and reuses freed ones first: writing to used pages is several times faster."""

from bisect import bisect_left, insort

PAGE = 4096


def rounded(size: int) -> int:
    return -(-size // PAGE) * PAGE


class Ranges:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.top = 0  # nothing at or above this is in use
        # The gaps below `top`. No two touch.
        self._by_size: list[tuple[int, int]] = []
        self.gaps: dict[int, int] = {}  # start to end
        self._starts: dict[int, int] = {}  # end to start

    def take(self, size: int) -> int | None:
        """The start of the tightest gap that fits, or None if there is no room."""
        size = rounded(size)
        place = bisect_left(self._by_size, (size, 0))
        if place < len(self._by_size):
            start = self._by_size[place][1]
            end = self._close(start)
            if start + size < end:
                self._open(start + size, end)
            return start
        if self.top + size > self._capacity:
            return None
        self.top += size
        return self.top - size

    def give(self, start: int, size: int) -> None:
        end = start + rounded(size)
        if end in self.gaps:
            end = self._close(end)
        if start in self._starts:
            start = self._starts[start]
            self._close(start)
        if end == self.top:
            self.top = start
        else:
            self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        insort(self._by_size, (end - start, start))
        self.gaps[start] = end
        self._starts[end] = start

    def _close(self, start: int) -> int:
        end = self.gaps.pop(start)
        del self._starts[end]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end
