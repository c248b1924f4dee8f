"""An agent joining the head, and joining it again after the head has restarted."""

from msgspec import field

from shoal.model.messages import Message
from shoal.model.messages.attempts import AttemptsHere
from shoal.model.messages.cluster import Endpoint
from shoal.model.nodes import NodeSpec


class Join(Message):
    """The head replies with `Joined` or `Shutdown`."""

    version: str
    node: bytes
    spec: NodeSpec | None  # None for a gateway, which lets programs in and runs no work
    endpoint: Endpoint | None
    accounts: tuple[str, ...] | None  # that it is able to serve; its certificate may allow fewer
    attempts: AttemptsHere = field(default_factory=AttemptsHere)


class Joined(Message):
    accounts: tuple[str, ...] | None
    heartbeat: float  # seconds between them
    revoked: list[int]  # serial numbers of certificates
    task: int | None = None  # its number in the names of devices; None for a gateway
