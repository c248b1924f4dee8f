"""What a person asks of a running cluster, with no application of their own."""

import contextlib
from typing import Literal, Self

from msgspec import Struct

from shoal.client.session import Session
from shoal.client.visit import visit
from shoal.model.messages.applications import ApplicationReport, KillApplication, ListApplications
from shoal.model.messages.cluster import ListNodes, NodeInfo
from shoal.model.requests import checked


class NodeReport(Struct, frozen=True):
    """Amounts are under the names that `cluster_resources` uses."""

    name: str
    rack: str
    partition: str
    labels: dict[str, str]
    state: Literal["up", "draining", "drained", "away"]
    resources: dict[str, float]
    available: dict[str, float]


def list_nodes(session: Session) -> list[NodeReport]:
    return [
        NodeReport(
            node.spec.name,
            node.spec.rack,
            node.spec.partition,
            node.spec.labels,
            node.state,
            node.spec.resources.amounts(),
            node.available.amounts(),
        )
        for node in session.ask(ListNodes(), list[NodeInfo], head=True)
    ]


class ClusterClient:
    """A connection to the cluster at `address`, or else at SHOAL_ADDRESS, or else to this machine's own."""

    def __init__(self, address: str | None = None) -> None:
        self._cleanup = contextlib.ExitStack()
        self._session = self._cleanup.enter_context(visit(address))

    def nodes(self) -> list[NodeReport]:
        return list_nodes(self._session)

    def applications(self) -> list[ApplicationReport]:
        """This user's `Application`s: those that have ended lately, then those that run."""
        return self._session.ask(ListApplications(), list[ApplicationReport], head=True)

    def application(self, id: str) -> ApplicationReport:
        """Raises `UnknownApplicationError` unless it is this user's."""
        return self._session.ask(ListApplications(checked("id", id, str)), list[ApplicationReport], head=True)[0]

    def kill(self, id: str) -> ApplicationReport:
        """End one of this user's applications, and return once its leases have ended. One that has ended stays so."""
        return self._session.ask(KillApplication(checked("id", id, str)), ApplicationReport, head=True)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
