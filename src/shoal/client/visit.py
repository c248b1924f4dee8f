"""Asking the head a few things as a person, with no application."""

import contextlib
import os
from collections.abc import Iterator

from shoal.client.discovery import standing_agent
from shoal.client.session import Session, greet
from shoal.wire.channel import Channel

PATIENCE = 5.0  # longer than a restart of the head takes


@contextlib.contextmanager
def visit(address: str | None = None, patience: float | None = PATIENCE) -> Iterator[Session]:
    """A question raises `ClusterError` once the head has been away for `patience` seconds."""
    sock, welcome, arena = greet(standing_agent(address))
    os.close(arena)
    session = Session(Channel(sock, blocking=True), welcome)
    session.patience = patience
    session.start(lambda: None, [])
    try:
        yield session
    finally:
        session.close("The visit is over.")
