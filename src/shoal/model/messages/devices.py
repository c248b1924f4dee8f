"""Asking about devices, and reporting the cards that others use."""

from shoal.model.messages import Message


class LocalDevices(Message):
    """From a process to its agent. The answer is a `NodeDevices`, or None from a gateway."""


class ListDevices(Message):
    """From a process to the head. The answer is a list of `NodeDevices` by task, without the tasks that it lacks."""

    tasks: list[int] | None = None  # None for all


class CardsUnavailable(Message):
    """From an agent to the head, whenever this changes: the cards that something outside the cluster uses."""

    reasons: dict[int, str]  # by place in `NodeSpec.gpus`
