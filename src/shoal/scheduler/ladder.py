"""Sets as the bits of an integer, indexed by a number.

"Which of 5,000 nodes have 4 CPUs and 16 GiB free" is then two look-ups and an AND, which is what keeps the cost of a
grant nearly independent of the size of the cluster.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator


def members(mask: int) -> Iterator[int]:
    """The places of the bits that are set, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def first_member(mask: int) -> int:
    return (mask ^ (mask - 1)).bit_length() - 1


class Ladder:
    """For each of some amounts, its rungs, the set of members whose value is at least that amount."""

    __slots__ = ("_exact", "_masks", "_rungs", "_values")

    def __init__(self, exact: int = 64) -> None:
        self._exact = exact  # past this many rungs, new ones are rounded, which bounds their number
        self._rungs: list[int] = []
        self._masks: list[int] = [0]  # one for each rung, and the empty set above them all
        self._values: dict[int, int] = {}

    def add_rung(self, amount: int) -> None:
        if len(self._rungs) >= self._exact and amount > 0 and not self.has_rung(amount):
            amount += -amount % (1 << max(0, amount.bit_length() - 4))
        if not self.has_rung(amount):
            place = bisect_left(self._rungs, amount)
            self._rungs.insert(place, amount)
            self._masks.insert(place, sum(1 << member for member, value in self._values.items() if value >= amount))

    def has_rung(self, amount: int) -> bool:
        place = bisect_left(self._rungs, amount)
        return place < len(self._rungs) and self._rungs[place] == amount

    def set(self, member: int, bit: int, value: int) -> None:
        """`bit` is `1 << member`, which callers have at hand."""
        values, rungs, masks = self._values, self._rungs, self._masks
        old = bisect_right(rungs, values[member]) if member in values else 0
        new = bisect_right(rungs, value)
        values[member] = value
        if old != new:
            crossed = slice(old, new) if old < new else slice(new, old)
            masks[crossed] = map(bit.__xor__, masks[crossed])

    def remove(self, member: int) -> None:
        if (value := self._values.pop(member, None)) is not None:
            for place in range(bisect_right(self._rungs, value)):
                self._masks[place] ^= 1 << member

    def at_least(self, amount: int) -> int:
        """Members that are sure to have this much. Where it is a rung, they are all that do."""
        return self._masks[bisect_left(self._rungs, amount)]

    def perhaps_at_least(self, amount: int) -> int:
        """Every member that has this much, and perhaps some that fall just short."""
        place = bisect_right(self._rungs, amount)
        return self._masks[place - 1] if place else -1

    def lowest(self, among: int) -> int:
        """Those of `among` that stand on the lowest rung that any of them does."""
        masks = self._masks
        low, high = 0, len(masks) - 1
        while low < high:
            middle = (low + high) // 2
            if among & masks[middle] == among:
                low = middle + 1
            else:
                high = middle
        return among ^ (among & masks[low])

    def highest(self, among: int) -> int:
        """Those of `among` that stand on the highest rung that any of them does."""
        masks = self._masks
        low, high = 0, len(masks) - 1
        while low < high:
            middle = (low + high) // 2
            if among & masks[middle]:
                low = middle + 1
            else:
                high = middle
        return among & masks[low - 1] if low else among
