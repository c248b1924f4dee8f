"""Carries one process's calls to one actor, in order and across the actor's restarts."""

from __future__ import annotations

from collections import deque
from pickle import loads

from shoal.model import ids
from shoal.model.errors import ActorDiedError, ActorUnavailableError
from shoal.model.messages.actors import ActorDown, ActorUp, WatchActor
from shoal.model.messages.deadlocks import Blocker
from shoal.model.messages.leases import Cancel, Cause
from shoal.runtime.calls import Call, Calls
from shoal.runtime.failures import failure
from shoal.runtime.links import Link
from shoal.runtime.targets import ActorKey

_BATCH = 64


class Line:
    def __init__(self, lines: Lines, key: ActorKey) -> None:
        self._calls = lines.calls
        self.key = key
        self._link: Link | None = None
        self._queue: deque[Call] = deque()
        self.sent: dict[int, Call] = {}  # unanswered, by serial, in the order sent
        lines.by_actor[key.actor] = self
        self._calls.session.tell_head(WatchActor(key.actor))

    def submit(self, call: Call) -> None:
        link = self._link
        if link and link.channel and not (self._queue or call.waiting or self._calls.frozen):
            self.sent[call.serial] = call
            link.send((call,))
        elif self.key.ordered or not call.waiting:
            self._queue.append(call)

    def advance(self, call: Call) -> None:
        if not self.key.ordered:
            self._queue.append(call)
        self._send_ready()

    def retry(self, call: Call) -> None:
        self._queue.appendleft(call)
        self._calls.session.reactor.run(self._send_ready)

    def cancel(self, call: Call, force: bool, recursive: bool) -> None:
        if call.link:
            session = self._calls.session
            session.tell(call.link.worker, Cancel(ids.call_id(session.process, call.serial), recursive))
        else:
            self._send_ready()

    def blockers(self, call: Call) -> list[Blocker | Call]:
        ahead = [self._queue[0]] if self._queue and not call.link and self._queue[0] is not call else []
        return [Blocker("actor", self.key.actor), *ahead]

    def is_starving(self) -> bool:
        return bool(self._queue) and not self._link

    def _send_ready(self) -> None:
        queue, link = self._queue, self._link
        if link is None or link.channel is None or self._calls.frozen:
            return
        ready = []
        while queue and (queue[0].done or not queue[0].waiting):
            call = queue.popleft()
            if not call.done:
                ready.append(call)
                self.sent[call.serial] = call
        for start in range(0, len(ready), _BATCH):
            link.send(ready[start : start + _BATCH])

    def _on_replies(self, payloads: list[bytes]) -> None:
        sent, finish = self.sent, self._calls.finish
        for payload in payloads:
            serial, value, extra = loads(payload)
            if serial < 0:
                self._calls.on_item(-serial, value, extra)
            else:
                finish(sent.pop(serial), value)

    def on_up(self, message: ActorUp) -> None:
        self._link = Link(self._calls, message.worker, message.address, self._on_replies)
        self._send_ready()

    def on_down(self, message: ActorDown) -> None:
        if self._link:
            link, self._link = self._link, None
            link.drain()
        sent, self.sent = list(self.sent.values()), {}
        text = f"The actor {self.key.title} ({self.key.actor.hex()}) {message.ending.text.rstrip('.')}."
        if message.final:
            del self._calls.routes[self.key]
            for call in (*sent, *self._queue):
                self._calls.finish(call, failure(ActorDiedError, text))
            self._queue.clear()
            return
        error = failure(ActorUnavailableError, f"{text} It is restarting; max_task_retries would repeat this call.")
        for place, call in reversed(list(enumerate(sent))):
            if not message.used and not call.cancelled:
                self._calls.retry(call, spend=False)
            else:
                was_running = place < self.key.concurrency and message.ending.cause is not Cause.PREEMPTED
                self._calls.on_lost(call, error, spend=was_running)


class Lines:
    """Passes the head's news of actors to their lines."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.by_actor: dict[bytes, Line] = {}
        calls.session.listen({ActorUp: self._on_up, ActorDown: self._on_down})

    def _on_up(self, message: ActorUp) -> None:
        self.by_actor[message.actor].on_up(message)

    def _on_down(self, message: ActorDown) -> None:
        line = self.by_actor.pop(message.actor) if message.final else self.by_actor[message.actor]
        line.on_down(message)
