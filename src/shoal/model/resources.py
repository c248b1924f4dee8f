"""Amounts of CPUs, memory, GPUs and custom resources, as integers."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Annotated

from msgspec import Meta, Struct

# One CPU, GPU or custom item. It is a multiple of 10,000 and of every number up to 16,
# so that decimals and the fractions that people write (1/3, 1/7) add up exactly.
UNIT = 90_090_000
MAX_AMOUNT = 10**10
MAX_MEMORY = 2**60
_RESERVED = "CPU", "GPU", "memory", ""
Amount = Annotated[int, Meta(ge=0, le=MAX_MEMORY)]  # no message with another is decoded


def _checked(name: str, amount: object, limit: int) -> float:
    if isinstance(amount, bool) or not isinstance(amount, Real):
        raise TypeError(f"{name} must be a number, not {amount!r}.")
    if not 0 <= float(amount) <= limit:
        raise ValueError(f"{name} must be between 0 and {limit:,}, not {amount!r}.")
    return float(amount)


def to_units(name: str, amount: float) -> int:
    """Round down, so that n requests for 1/n always fit in one."""
    units = math.floor(_checked(name, amount, MAX_AMOUNT) * UNIT * (1 + 2**-48))
    if amount and units < UNIT // 10_000:
        raise ValueError(f"{name} must be 0 or at least 0.0001, not {amount!r}.")
    return units


class Resources(Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """What a request needs or a node has. Memory is in bytes; all else is in `UNIT`s."""

    cpus: Amount = 0
    memory: Amount = 0
    gpus: Amount = 0  # a fraction of one card, or whole cards
    custom: tuple[tuple[str, Amount], ...] = ()  # sorted by name, with no zeros

    @classmethod
    def of(
        cls, cpus: float = 0, memory: float = 0, gpus: float = 0, custom: Mapping[str, float] | None = None
    ) -> "Resources":
        """From amounts as people give them."""
        for name in custom or ():
            if not isinstance(name, str) or name in _RESERVED:
                raise ValueError(f"{name!r} cannot name a custom resource. Use num_cpus, num_gpus or memory for those.")
        cards = to_units("num_gpus", gpus)
        if cards > UNIT and cards % UNIT:
            raise ValueError(f"num_gpus must be a fraction of one card or a whole number, not {gpus!r}.")
        named = {name: to_units(f"resources[{name!r}]", amount) for name, amount in (custom or {}).items()}
        return cls(
            to_units("num_cpus", cpus),
            int(_checked("memory", memory, MAX_MEMORY)),
            cards,
            tuple(sorted(item for item in named.items() if item[1])),
        )

    def is_well_formed(self) -> bool:
        """Whether `of` could have given it."""
        names = [name for name, units in self.custom if units and name not in _RESERVED]
        return not (self.gpus > UNIT and self.gpus % UNIT) and sorted(set(names)) == [name for name, _ in self.custom]

    def amounts(self) -> dict[str, float]:
        """The amounts that are not zero, under Ray's names."""
        named = {"CPU": self.cpus / UNIT, "GPU": self.gpus / UNIT, "memory": float(self.memory)}
        named.update((name, units / UNIT) for name, units in self.custom)
        return {name: amount for name, amount in named.items() if amount}

    def __add__(self, other: "Resources") -> "Resources":
        custom = dict(self.custom)
        for name, units in other.custom:
            custom[name] = custom.get(name, 0) + units
        return Resources(
            self.cpus + other.cpus, self.memory + other.memory, self.gpus + other.gpus, tuple(sorted(custom.items()))
        )

    def __str__(self) -> str:
        return ", ".join(describe(name, amount) for name, amount in self.amounts().items()) or "nothing"


def describe(name: str, amount: float) -> str:
    """One entry of `Resources.amounts`, in words."""
    if name == "memory":
        return f"{amount / 2**30:.4g} GiB of memory"
    if name in ("CPU", "GPU"):
        return f"{amount:g} {name}{'' if amount == 1 else 's'}"
    return f"{amount:g} of {name!r}"
