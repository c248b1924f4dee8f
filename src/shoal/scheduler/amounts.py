"""Sums over resources by name. Inside the scheduler an amount is a dict, which stays small however many kinds exist."""

from collections import defaultdict

from shoal.model.config import Amounts
from shoal.model.resources import UNIT, Resources, describe

CPU = "CPU"
MEMORY = "memory"
GPU = "GPU"

Tally = defaultdict[str, int]


def tally(start: Amounts | None = None) -> Tally:
    return defaultdict(int, start or ())


def add(total: Tally, amounts: Amounts, sign: int = 1) -> None:
    for name, amount in amounts.items():
        total[name] += sign * amount


def plus(first: Amounts, second: Amounts, sign: int = 1) -> Tally:
    total = tally(first)
    add(total, second, sign)
    return total


def with_cpus(amounts: Amounts, cpus: int) -> Amounts:
    others = {name: amount for name, amount in amounts.items() if name != CPU}
    return {CPU: cpus, **others} if cpus > 0 else others


def dominant(used: Amounts, whole: Amounts) -> float:
    """The largest fraction of `whole` in use, over the resources of which `whole` has some."""
    most = 0.0
    for name, amount in used.items():
        if (size := whole.get(name)) and amount / size > most:
            most = amount / size
    return most


def amounts_of(resources: Resources) -> Amounts:
    named = {CPU: resources.cpus, MEMORY: resources.memory, GPU: resources.gpus, **dict(resources.custom)}
    return {name: amount for name, amount in named.items() if amount}


def resources_of(amounts: Amounts) -> Resources:
    rest = {name: amount for name, amount in amounts.items() if amount > 0}
    return Resources(rest.pop(CPU, 0), rest.pop(MEMORY, 0), rest.pop(GPU, 0), tuple(sorted(rest.items())))


def rounded_up(resources: Resources, step: Resources) -> Resources:
    """To the next multiples of `step`. GPUs and custom resources are rounded only if they were asked for."""
    amounts = amounts_of(resources)
    if not amounts:
        return resources
    for name, size in amounts_of(step).items():
        if name in amounts or name in (CPU, MEMORY):
            amounts[name] = max(1, -(-amounts.get(name, 0) // size)) * size
    if amounts.get(GPU, 0) > UNIT:
        amounts[GPU] += -amounts[GPU] % UNIT
    return resources_of(amounts)


def in_words(name: str, amount: int) -> str:
    return describe(name, amount if name == MEMORY else amount / UNIT)
