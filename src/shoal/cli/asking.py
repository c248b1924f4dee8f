"""How commands put a question to the running cluster."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from shoal.model.messages import Message

T = TypeVar("T")


def ask_head(message: "Message", kind: type[T]) -> T:
    from shoal.client.visit import visit

    with visit() as session:
        return session.ask(message, kind, head=True)
