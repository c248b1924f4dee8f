"""Where an agent's messages go."""

from shoal.model.messages import Message
from shoal.wire.codec import encode
from shoal.wire.connection import Connection


class Post:
    def __init__(self, head: Connection) -> None:
        self.head = head
        self.processes: dict[bytes, Connection] = {}  # the living, oldest first

    def tell(self, process: bytes, message: Message, ticket: int = 0) -> None:
        self.forward(process, encode(message, ticket))

    def forward(self, process: bytes, payload: bytes) -> None:
        if connection := self.processes.get(process):
            connection.forward(payload)
