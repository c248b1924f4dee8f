"""Calls that outlive their caller.

A worker entrusts a call to its agent when the call's ref leaves the worker, and all its other calls when it exits. Once
the worker has gone, the oldest process of its application inherits them. A call that another worker had already taken
is passed on only with that worker's reply, or after its death, so it does not run twice.
"""

from collections.abc import Iterable

from shoal.agent.objects import Objects
from shoal.agent.post import Post
from shoal.model import ids
from shoal.model.messages.objects import Abandon, Discharge, Entrust, Inherit, LateReply
from shoal.wire.codec import Sender


class Orphans:
    def __init__(self, post: Post, objects: Objects) -> None:
        self._post = post
        self._objects = objects
        # Both by living caller, then by call.
        self._entrusted: dict[bytes, dict[bytes, Entrust]] = {}
        self._early: dict[bytes, dict[bytes, LateReply]] = {}
        self._running: dict[bytes, Entrust] = {}  # by call: the caller has gone and the worker has not answered
        self._abandoned: dict[bytes, bytes] = {}  # by worker: the call that it is being killed to cancel
        self.handlers = {
            Entrust: self._on_entrust,
            Discharge: self._on_discharge,
            LateReply: self._on_late_reply,
            Abandon: self._on_abandon,
        }

    def _on_abandon(self, sender: Sender, message: Abandon) -> None:
        if message.worker in self._post.processes:
            self._abandoned[message.worker] = message.call

    def _on_entrust(self, sender: Sender, message: Entrust) -> None:
        calls = self._entrusted.setdefault(sender.process, {})
        self._let_go([calls.pop(message.call, None)])
        calls[message.call] = message

    def _on_discharge(self, sender: Sender, message: Discharge) -> None:
        self._let_go([self._entrusted.get(sender.process, {}).pop(message.call, None)])

    def _on_late_reply(self, sender: Sender, reply: LateReply) -> None:
        caller = reply.call[ids.PROCESS]
        if caller in self._post.processes:
            self._early.setdefault(caller, {})[reply.call] = reply
        elif call := self._running.pop(reply.call, None):
            self._pass_on(call, reply)
        else:
            self._let_go([reply])

    def on_process_gone(self, process: bytes) -> list[bytes]:
        """Gives the results that will still come."""
        calls = self._entrusted.pop(process, {}).values()
        replies = self._early.pop(process, {})
        abandoned = self._abandoned.pop(process, b"")
        for call in calls:
            if call.parent == abandoned:
                self._pass_on(call, replies.pop(call.call, None), cancelled=True)
            elif call.call not in replies and call.worker in self._post.processes:
                self._running[call.call] = call
            else:
                self._pass_on(call, replies.pop(call.call, None))
        self._let_go(replies.values())
        for call in [call for call in self._running.values() if call.worker == process]:
            self._pass_on(self._running.pop(call.call), None)
        return [result for call in calls for result in call.results]

    def _pass_on(self, call: Entrust, reply: LateReply | None, *, cancelled: bool = False) -> None:
        app = call.call[ids.APP]
        if heir := next((process for process in self._post.processes if process[ids.APP] == app), None):
            self._objects.hold(heir, call.pins + (reply.pins if reply else []))
            self._post.tell(heir, Inherit(call.record, call.started, reply.reply if reply else None, cancelled))
        self._let_go([call, reply])

    def _let_go(self, kept: Iterable[Entrust | LateReply | None]) -> None:
        for message in filter(None, kept):
            self._objects.hold(message.call, message.pins, -1)
