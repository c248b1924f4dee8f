"""Tracing."""

from shoal.model.messages import Message


class Span(Message):
    """From a worker to its program, before the call's reply. Small bytes are the cheapest way to keep many."""

    packed: bytes
