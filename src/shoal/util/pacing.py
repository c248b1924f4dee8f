"""How many calls to hand to the cluster at once."""

from collections.abc import Mapping
from typing import Any

import shoal

CHUNKS_EACH = 4  # of a map, for each process. So many calls may leave before any has proved quick.
_QUICK = 0.05  # seconds from handing a call over to seeing its result
_MOST = 1024
_STRIDE = 4  # by which the window grows while it is far from full


def capacity(options: Mapping[str, Any], cluster: Mapping[str, float] | None = None) -> int | None:
    """The most tasks with these options that the cluster could run at once, or None if they need nothing."""
    needs = {"CPU": options.get("num_cpus", 1), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    needs.update(options.get("resources") or {})
    has = shoal.resources_in_reach() if cluster is None else cluster
    return min((max(1, int(has.get(name, 0) / need + 1e-6)) for name, need in needs.items() if need), default=None)


def parallelism(options: Mapping[str, Any]) -> int:
    return capacity(options) or capacity({}) or 1


class Window:
    """Grows while calls come back quickly, so that small ones travel together, and shrinks when they do not.

    Beyond `least`, it thus holds about `_QUICK` seconds of work, whatever the size of the calls and their values.
    """

    def __init__(self, least: int) -> None:
        self.least = self.size = least

    def note(self, seconds: float) -> None:
        if seconds < _QUICK:
            self.size += _STRIDE if seconds < _QUICK / 10 and self.size < _MOST - _STRIDE else self.size < _MOST
        elif self.size > self.least:
            self.size -= 1
