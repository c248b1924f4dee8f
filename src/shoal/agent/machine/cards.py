"""Keeps a node's real cards apart from everything else on the machine.

A card is locked from its first lease to the end of its last, so clusters that share a machine all see every card and
never use the same one at once. The lock is a name in Linux's abstract socket namespace: any account can take it, it
needs no shared folder, and it goes with its process.
"""

import asyncio
import errno
import os
import re
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from shoal.agent.machine import nvml
from shoal.agent.machine.outsiders import outsider
from shoal.agent.machine.utilization import Meter
from shoal.model.messages.devices import CardUse
from shoal.model.nodes import Gpu

_SHARE = "SHOAL_SHARE_GPUS"
_UUID = r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_PERIOD = 1.0
_LOCKED = "in use by another Shoal cluster on this machine"


class Cards:
    """`on_change` gets `unavailable` whenever that changes. `program` is the process that embeds this agent, if any."""

    def __init__(
        self, gpus: Sequence[Gpu], on_change: Callable[[dict[int, str]], None], program: int | None = None
    ) -> None:
        self.unavailable: dict[int, str] = {}  # why, by place
        self._on_change = on_change
        self._program = program
        self._leases: dict[int, Sequence[int]] = {}  # the places of each
        self._keepers: dict[int, int] = {}  # the process above each lease that an earlier agent started
        self._users: Counter[int] = Counter()  # leases, by place
        self._locks: dict[int, socket.socket] = {}
        real = {place: gpu.selector for place, gpu in enumerate(gpus) if re.fullmatch(_UUID, gpu.selector)}
        self._real = {} if os.environ.get(_SHARE) == "1" else real  # those to keep apart
        self._nvml = nvml.start() if real else None
        self._handles = {}
        if self._nvml:
            for place, uuid in real.items():
                with suppress(self._nvml.NVMLError):  # declared, and not on this machine
                    self._handles[place] = self._nvml.nvmlDeviceGetHandleByUUID(uuid)
        self.on_use: Callable[[dict[int, CardUse]], None] = lambda uses: None
        self._meter = Meter(self._nvml, self._handles)
        self._timer: asyncio.TimerHandle | None = None

    def watch(self) -> None:
        """Look at every card now, and from now on. Each call has their use reported anew."""
        self._meter.reset()
        if self._timer:
            self._timer.cancel()
        if self._real or self._handles:
            self._tick()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_PERIOD, self._tick)
        self.look()
        if uses := self._meter.sample():
            self.on_use(uses)

    def look(self) -> None:
        self._publish({place: reason for place in self._real if (reason := self._why_not(place))})

    def claim(self, lease: int, places: Sequence[int]) -> bool:
        """Take a lease's cards, all or none. The head may have granted one that has just been taken."""
        real = [place for place in places if place in self._real]
        if not real:
            return True
        reasons = {}
        for place in real:
            if reason := self._why_not(place) or self._lock(place):
                reasons[place] = reason
        self._leases[lease] = real
        self._users.update(real)
        if reasons:
            self.release(lease)
            self._publish(self.unavailable | reasons)
        return not reasons

    def adopt(self, lease: int, places: Sequence[int], keeper: int) -> None:
        """Take the cards of a lease that is already running."""
        self._keepers[lease] = keeper
        self._leases[lease] = [place for place in places if place in self._real]
        self._users.update(self._leases[lease])
        for place in self._leases[lease]:
            self._lock(place)

    def release(self, lease: int) -> None:
        """Call this once every process of the lease has gone."""
        self._keepers.pop(lease, None)
        for place in self._leases.pop(lease, ()):
            self._users[place] -= 1
            if not self._users[place] and (lock := self._locks.pop(place, None)):
                lock.close()

    def _publish(self, reasons: dict[int, str]) -> None:
        if reasons != self.unavailable:
            self.unavailable = reasons
            self._on_change(reasons)

    def _why_not(self, place: int) -> str:
        leased = place in self._locks
        if not leased and _is_locked(self._real[place]):
            return _LOCKED
        if place not in self._handles:
            return ""
        keepers = self._keepers.values()
        process = outsider(self._nvml, self._handles[place], leased=leased, program=self._program, keepers=keepers)
        return process and f"in use outside Shoal ({process})"

    def _lock(self, place: int) -> str:
        """Why it could not be locked, or nothing."""
        if place not in self._locks:
            try:
                self._locks[place] = _take_lock(self._real[place])
            except OSError as error:
                return _LOCKED if error.errno == errno.EADDRINUSE else f"impossible to lock ({error.strerror})"
        return ""


def _lock_name(uuid: str) -> str:
    return f"\0shoal-card-{uuid}"


def _take_lock(uuid: str) -> socket.socket:
    lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        lock.bind(_lock_name(uuid))
        lock.shutdown(socket.SHUT_RD)  # only its name matters
    except OSError:
        lock.close()
        raise
    return lock


def _is_locked(uuid: str) -> bool:
    """Asks without taking it, so that two that ask at once do not see each other."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.connect(_lock_name(uuid))
        return True
    return False
