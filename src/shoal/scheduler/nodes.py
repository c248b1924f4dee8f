"""One node's room, and whether one lease fits in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from shoal.model.config import Amounts
from shoal.model.nodes import Gpu, NodeSpec
from shoal.model.resources import UNIT, Resources
from shoal.scheduler.amounts import GPU, Tally, amounts_of, tally, with_cpus

if TYPE_CHECKING:
    from shoal.scheduler.pool import Pool
    from shoal.scheduler.records import Hold, Tenancy


class CardFilter(Struct, frozen=True):
    models: tuple[str, ...]  # empty for any
    least_memory: int
    most_memory: int | None = None

    def accepts(self, gpu: Gpu) -> bool:
        if self.models and gpu.model not in self.models:
            return False
        return self.least_memory <= gpu.memory and (self.most_memory is None or gpu.memory <= self.most_memory)


class Part:
    """What one lease needs: the whole of an ordinary request, or one bundle of a gang."""

    __slots__ = ("bundle", "cards", "filters", "gpus", "need", "nodes", "resources", "size")

    def __init__(self, resources: Resources, cards: CardFilter | None = None, bundle: int = 0) -> None:
        self.resources = resources
        self.need = amounts_of(resources)
        self.gpus = resources.gpus
        self.cards = cards
        self.bundle = bundle
        self.size = 0.0  # its dominant share of the partition
        self.nodes = 0  # those that could hold it if they were empty
        self.filters: list[tuple[str, int]] = []  # how it came to `nodes`: what the losers lack, and who was left


class Spot(Struct):
    """Room on one node. Each of `cards` gives all of the need's GPUs, if they are a fraction, or else one."""

    node: Node
    need: Amounts
    cards: tuple[int, ...] = ()


class Room:
    """Free amounts. They can be negative where room is held that is still in use."""

    __slots__ = ("amounts", "cards")

    def __init__(self, amounts: Tally, cards: list[int]) -> None:
        self.amounts = amounts
        self.cards = cards

    def copy(self) -> Room:
        return Room(self.amounts.copy(), self.cards.copy())

    def add(self, spot: Spot, sign: int = 1) -> None:
        amounts = self.amounts
        for name, amount in spot.need.items():
            amounts[name] += sign * amount
        if spot.cards:
            each = sign * spot.need[GPU] // len(spot.cards)
            for card in spot.cards:
                self.cards[card] += each

    def largest_request(self, name: str) -> int:
        """The most of this resource that one lease could get."""
        if name == GPU and self.cards:
            return self.cards.count(UNIT) * UNIT or max(self.cards)
        return self.amounts.get(name, 0)


def choose_cards(free: Sequence[int], gpus: Sequence[Gpu], part: Part) -> tuple[int, ...] | None:
    """The tightest card for a fraction, and otherwise the first whole ones."""
    if part.cards is not None:
        free = [room if part.cards.accepts(gpu) else 0 for room, gpu in zip(free, gpus, strict=True)]
    if part.gpus < UNIT:
        enough = [room for room in free if room >= part.gpus]
        return (free.index(min(enough)),) if enough else None
    if free.count(UNIT) * UNIT < part.gpus:
        return None
    chosen = [free.index(UNIT)]
    while len(chosen) * UNIT < part.gpus:
        chosen.append(free.index(UNIT, chosen[-1] + 1))
    return tuple(chosen)


class Node:
    __slots__ = ("bit", "empty", "free", "holds", "idle", "name", "place", "pool", "spec", "tenancies")

    def __init__(self, spec: NodeSpec, pool: Pool, place: int) -> None:
        self.spec = spec
        self.name = spec.name
        self.pool = pool
        self.place = place
        self.bit = 1 << place
        self.empty = Room(tally(amounts_of(spec.resources)), [UNIT] * len(spec.gpus))
        self.idle = self.empty.copy()  # in no lease
        self.free = self.idle  # in no lease and not held; the very same object while nothing is held
        self.tenancies: dict[int, Tenancy] = {}
        self.holds: list[Hold] = []  # in the order in which they are served

    def fit(self, room: Room, part: Part, sublet: int = 0) -> Spot | None:
        """Where the part would lie in `room`, if `sublet` of its CPUs come from elsewhere."""
        need = with_cpus(part.need, part.resources.cpus - sublet) if sublet else part.need
        amounts = room.amounts
        for name, amount in need.items():
            if amounts[name] < amount and name != GPU:
                return None
        if not part.gpus:
            return Spot(self, need)
        cards = choose_cards(room.cards, self.spec.gpus, part)
        return None if cards is None else Spot(self, need, cards)

    def lacks(self, room: Room, part: Part) -> list[str]:
        """The resources that keep the part out of `room`."""
        return [
            name
            for name, amount in part.need.items()
            if (choose_cards(room.cards, self.spec.gpus, part) is None if name == GPU else room.amounts[name] < amount)
        ]

    def occupy(self, spot: Spot, sign: int = 1) -> None:
        self.idle.add(spot, -sign)
        if self.free is not self.idle:
            self.free.add(spot, -sign)
        self.pool.changed.add(self)

    def unreserved(self) -> Room:
        """The free room for work that may ignore a reservation."""
        if not self.pool.reserved & self.bit:
            return self.free
        room = self.free.copy()
        for hold in self.holds:
            if hold.claim is self.holds[-1].claim:
                room.add(hold.kept)
        return room
