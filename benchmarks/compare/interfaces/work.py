"""The large inputs, and what is done with them."""

from datetime import date
from typing import Any

LARGE_BYTES = 16_000_000
LARGE_CALLS = 8


def ones(size: int) -> Any:
    import numpy as np

    return np.ones(size // 8)


def large_array(scale: int) -> Any:
    return ones(LARGE_BYTES * scale)


def dates() -> list[date]:
    return [date.fromordinal(700_000 + day) for day in range(30_000)]


def total(array: Any) -> int:
    """Reads all of it."""
    return int(array.sum())


def doubled(array: Any) -> Any:
    """Reads all of it, and gives as much back."""
    return array * 2


def doubled_in_place(array: Any) -> int:
    """The worst case for memory that is copied when it is written to."""
    array *= 2
    return total(array)


class Doubler:
    def doubled(self, array: Any) -> Any:
        return doubled(array)
