"""Numbers and lists in sentences and tables."""

from collections.abc import Collection
from itertools import islice


def amount(number: float) -> str:
    """Three digits or so, and never an exponent."""
    return f"{number:,.0f}" if number >= 99.95 else f"{round(number, 1 if number >= 1 else 3):g}"


def listed(names: Collection[str], most: int = 6) -> str:
    first = ", ".join(islice(names, most))
    return f"{first} and {len(names) - most:,} more" if len(names) > most else first
