"""Finds the cluster that a program should use, or starts one for it alone."""

import contextlib
import os
import shutil
from typing import NamedTuple

from shoal.model.errors import ClusterError
from shoal.model.homes import Home, homes
from shoal.model.messages.services import EmbeddedOptions, NodeOptions
from shoal.wire.channel import connect
from shoal.wire.launch import Service


class Found(NamedTuple):
    agent: str  # the path of its socket
    how: str  # a sentence for the user


def _answers(path: str) -> bool:
    try:
        connect(path).close()
    except OSError:
        return False
    return True


def local_agent() -> str | None:
    """The agent of the cluster that this machine belongs to, if it is running."""
    return next((home.agent for home in homes() if _answers(home.agent)), None)


def standing_agent(address: str | None = None) -> str:
    """For an address, or else SHOAL_ADDRESS, or else this machine's own cluster. Raises `ClusterError`."""
    address = address or os.environ.get("SHOAL_ADDRESS") or "auto"
    if os.path.isdir(address):
        return Home(address).agent
    if "/" in address:
        return address
    if address == "auto":
        if agent := local_agent():
            return agent
        raise ClusterError("This machine is in no running cluster. Start one with `shoal up`, or use `shoal join`.")
    from shoal.client.services import belongs_to

    for home in homes():
        if _answers(home.agent) and belongs_to(home, address):
            return home.agent
    raise ClusterError(
        f"This machine is not a node of a cluster at {address}. Programs reach a cluster through their own machine's "
        "agent: run `shoal join` here, with --gateway if the machine should run no work."
    )


def find_or_start(
    address: str | None, cleanup: contextlib.ExitStack, node: NodeOptions | None = None, config: bytes | None = None
) -> Found:
    """`node` and `config` describe a cluster to start. `cleanup` then stops it."""
    node = node or NodeOptions()
    described = config is not None or node != NodeOptions(temp_dir=node.temp_dir)
    if address not in (None, "local") and described:
        raise ValueError("Amounts, labels and config describe a new cluster, so they cannot go with an address.")
    if address != "local" and not described:
        if chosen := address or os.environ.get("SHOAL_ADDRESS"):
            if chosen != "local":
                agent = standing_agent(chosen)
                source = "" if address else ", from SHOAL_ADDRESS"
                return Found(agent, f"Using the cluster at {agent if chosen == 'auto' else chosen}{source}.")
        elif own := local_agent():
            return Found(own, f"Using the cluster that this machine belongs to, at {own}.")

    service = Service("shoal.embedded", EmbeddedOptions(node, config, parent=os.getpid()))
    agent = os.fsdecode(service.ready(bytes))

    @cleanup.callback
    def stop() -> None:
        if service.stop():  # it was killed, and could not do this itself
            shutil.rmtree(os.path.dirname(agent), ignore_errors=True)

    return Found(agent, "Started an embedded cluster for this program alone.")
