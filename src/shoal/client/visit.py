"""Asking the head a few things as a person, with no application."""

import contextlib
import os
from collections.abc import Iterator

from shoal.client.discovery import standing_agent
from shoal.client.session import Session, greet
from shoal.wire.channel import Channel


@contextlib.contextmanager
def visit(address: str | None = None) -> Iterator[Session]:
    sock, welcome, arena = greet(standing_agent(address))
    os.close(arena)
    session = Session(Channel(sock, blocking=True), welcome)
    session.start(lambda: None, [])
    try:
        yield session
    finally:
        session.close("The visit is over.")
