"""What the workers run."""

from collections.abc import Iterator
from typing import Any


def length(value: Any) -> int:
    return len(value)


def count(*values: object) -> int:
    return len(values)


def numbers(count: int) -> Iterator[int]:
    yield from range(count)
