"""An agent's messages to the head. None is lost while the head is away, or with a head that had not yet saved it."""

from collections.abc import Callable

from shoal.model.messages import FromProcess, Message
from shoal.model.messages.membership import Holdings, Received, Relay, Report
from shoal.model.messages.programs import RecentOutput
from shoal.wire.codec import encode, ticket_of
from shoal.wire.streams import Outgoing


class Uplink:
    def __init__(self) -> None:
        self._stream = Outgoing()
        self._write: Callable[[bytes], None] | None = None
        self._lasting = True
        self.away = True

    def send(self, message: Message, on_saved: Callable[[], None] | None = None) -> None:
        """`on_saved` is called once the head has the message's effects on its disk."""
        payload = encode(message)
        if self._write:
            self._write(payload)
        if self._lasting:
            self._stream.add(b"" if _is_fleeting(message) else payload, on_saved)
        elif on_saved:
            on_saved()

    def open(self, write: Callable[[bytes], None], holdings: Holdings, *, lasting: bool) -> None:
        """Call this on `Joined`. A head that is not `lasting` saves nothing, and is never replaced."""
        self._write, self._lasting, self.away = write, lasting, False
        write(encode(Report(self._stream.first, list(self._stream.unconfirmed), holdings)))
        if not lasting:
            self._stream.confirm(self._stream.count)

    def on_received(self, message: Received) -> None:
        self._stream.confirm(message.count)


def _is_fleeting(message: Message) -> bool:
    """Whether only its number is kept, because a later head has no use for it. These are also the large ones.

    The last head may have refused a question, and if not it is asked again. `Peers` repeats what was being relayed.
    """
    if isinstance(message, FromProcess):
        return bool(ticket_of(message.payload))
    return isinstance(message, Relay | RecentOutput)
