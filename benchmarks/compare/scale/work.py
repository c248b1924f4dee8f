"""What the workers run."""

from collections.abc import Iterator
from typing import Any


def length(value: Any) -> int:
    return len(value)


def count(*values: object) -> int:
    return len(values)


def numbers(count: int) -> Iterator[int]:
    for number in range(count):  # noqa: UP028 - Ray calls `send`, which a range's iterator lacks
        yield number


def pieces(count: int, size: int) -> list[Any]:
    import numpy as np

    return [np.ones(size, np.uint8) for _ in range(count)]


def total_length(*values: Any) -> int:
    return sum(map(len, values))
