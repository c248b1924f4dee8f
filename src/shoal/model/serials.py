"""Sets of certificates' serial numbers.

Nodes are numbered as they are let in, so those that have gone make at most one range more than there are nodes left.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

Ranges = list[tuple[int, int]]  # each from its first number up to, and without, its second


class Serials:
    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self._bounds: list[int] = []  # ascending: a start, a stop, a start
        self.update(ranges)

    def update(self, ranges: Iterable[tuple[int, int]]) -> None:
        for start, stop in ranges:
            if start < stop:
                low, high = bisect_left(self._bounds, start), bisect_right(self._bounds, stop)
                self._bounds[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    def __contains__(self, serial: object) -> bool:
        return isinstance(serial, int) and bisect_right(self._bounds, serial) % 2 == 1

    def ranges(self) -> Ranges:
        return list(zip(self._bounds[::2], self._bounds[1::2], strict=True))
