"""Time, chance and the network."""

import heapq
import itertools
import zlib
from collections import Counter
from random import Random

from shoal.wire.streams import Incoming, Outgoing

START = 1_800_000_000.0


class World:
    def __init__(self, seed, *, verbose=False):
        self.random = Random(seed)
        self.now = START
        self.calm = False  # once set, nothing more goes wrong
        self.reached = Counter()
        self.digest = 0  # of all that has happened
        self._verbose = verbose
        self._events = []
        self._order = itertools.count()

    def after(self, delay, action, *args):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, args))

    def run(self, seconds, done=lambda: False):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end and not done():
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        if not done():
            self.now = end

    def chance(self, probability):
        """Of a fault."""
        return not self.calm and self.random.random() < probability

    def latency(self):
        return self.random.expovariate(1 if self.chance(0.02) else 500)

    def note(self, who, what, payload=b""):
        self.digest = zlib.crc32(payload, zlib.crc32(f"{self.now} {who}".encode(), self.digest))
        if self._verbose:
            print(f"{self.now - START:9.4f} {who}: {what}")

    def fault(self, name, who=""):
        self.reached[name] += 1
        self.note(f"FAULT {name}", who)


class End:
    """One end of a TCP connection. What it sends arrives late but in order, until the connection breaks."""

    def __init__(self, world):
        self._world = world
        self.other = self
        self.on_payload = self.on_close = lambda *_: None
        self.open = True
        self.cut = self.at_fault = False
        self._clear_at = 0.0

    @classmethod
    def pair(cls, world):
        one, two = cls(world), cls(world)
        one.other, two.other = two, one
        return one, two

    def send(self, payload):
        if self.open:
            self._carry(self.other._receive, payload)

    def forward(self, *payloads):
        for payload in payloads:
            self.send(payload)

    def trust(self, on_payload, on_close):
        self.on_payload, self.on_close = on_payload, on_close

    def close(self):
        if self.open:
            self.open = False
            self._carry(self.other.lose)

    def lose(self):
        if self.open:
            self.open = False
            self.on_close()

    def crash(self):
        """What it had sent may or may not arrive, and the other end may take a while to find out."""
        if self._world.chance(0.5):
            self.cut = True
            self._world.after(self._world.random.uniform(0, 2), self.other.lose)
        self.close()

    def _carry(self, action, *args):
        self._clear_at = max(self._clear_at + 1e-6, self._world.now + self._world.latency())
        self._world.after(self._clear_at - self._world.now, lambda: self.cut or action(*args))

    def _receive(self, payload):
        if self.open:
            self.on_payload(payload)


class Route:
    """A numbered stream between two agents, over a way that drops, repeats and reorders."""

    def __init__(self, world, deliver, is_wanted):
        self._world = world
        self._deliver = deliver
        self._is_wanted = is_wanted
        self._outgoing, self._incoming = Outgoing(), Incoming()

    def send(self, payload):
        if not self._outgoing.unconfirmed:
            self._world.after(1, self._resend)
        self._outgoing.add(payload)
        self._carry(self._receive, self._outgoing.count - 1, [payload])

    def _resend(self):
        if self._outgoing.unconfirmed and self._is_wanted():
            self._world.after(1, self._resend)
            self._carry(self._receive, self._outgoing.first, list(self._outgoing.unconfirmed))

    def _carry(self, action, *args):
        for _ in range(0 if self._world.chance(0.1) else 2 if self._world.chance(0.1) else 1):
            self._world.after(self._world.latency(), action, *args)

    def _receive(self, first, payloads):
        if self._is_wanted():
            self._world.reached["a message overtook another"] += first > self._incoming.count
            self._world.reached["a message came twice"] += first < self._incoming.count
            for payload in self._incoming.take(first, payloads):
                self._deliver(payload)
            self._carry(self._outgoing.confirm, self._incoming.count)
