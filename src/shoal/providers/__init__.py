"""Thin adapters that start, list and stop agents on an engine. Each runs in a process of its own: see `host`."""

from typing import Protocol

from shoal.model.pools import Sighting


class EngineError(Exception):
    """An engine has refused, in these words."""


class Provider(Protocol):
    """Nodes are known to the engine by the cluster and their names alone, so a provider has nothing to remember."""

    def start(self, name: str, ticket: str) -> None:
        """The node must find `ticket` in `TICKET_VARIABLE`, and no listing of the engine may show it."""

    def stop(self, names: list[str]) -> None:
        """Those that have gone already are no error."""

    def nodes(self) -> dict[str, Sighting]:
        """All of the pool's, with every one that `start` has returned for and that has not ended."""


def pool_of(node: str) -> str:
    return node.rpartition("-")[0]
