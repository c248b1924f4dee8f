"""Joining, leaving and asking about the cluster."""

from msgspec import Struct

from shoal.model.messages import Message
from shoal.model.nodes import NodeSpec
from shoal.model.resources import Resources

Env = tuple[tuple[str, str], ...]


class Program(Struct):
    """What workers need in order to look like the program that they serve. Paths need not be UTF-8."""

    python: bytes
    path: list[bytes]
    folder: bytes
    environ: dict[bytes, bytes]
    namespace: str
    env_vars: Env = ()
    wait_if_infeasible: bool = False


class EmbeddedOptions(Struct):
    """What a program tells the cluster that it starts for itself."""

    program: int  # its process id
    num_cpus: float | None = None
    num_gpus: float | None = None
    memory: float | None = None
    resources: dict[str, float] | None = None
    labels: dict[str, str] | None = None
    object_store_memory: int | None = None
    config: bytes | None = None  # a path
    temp_dir: bytes | None = None
    spill_dir: bytes | None = None


# From a process to its agent


class Hello(Message):
    """The first message of a process that the agent did not start. The answer is a `Welcome`."""

    app: bytes | None = None  # None begins a new application


class Welcome(Struct):
    """Who a process is. The descriptor of its application's arena travels with this."""

    process: bytes
    address: bytes  # of the agent
    spill_dir: bytes


class ReadLogs(Message):
    """Instead of `Hello`: send this application's `Output` here, and close after the last of it."""

    app: bytes


class Output(Message):
    pid: int
    title: str
    stderr: bool
    data: bytes


class Register(Message):
    """Admit this program's application. The answer is its queue."""

    program: Program
    queue: str | None
    priority: int


class Sync(Message):
    """Answered once all that came before has been dealt with."""


# From a process to the head


class ListNodes(Message):
    """The answer is a list of `NodeInfo`."""


class NodeInfo(Struct):
    id: bytes
    spec: NodeSpec
    available: Resources


class ListQueues(Message):
    """The answer is a list of `QueueInfo`."""

    partition: str = ""


class QueueInfo(Struct):
    """One queue in one partition. Amounts are under the names that `cluster_resources` uses."""

    name: str
    leaf: bool
    used: dict[str, float]
    guarantee: dict[str, float]
    maximum: dict[str, float]
    applications: int
    waiting: int  # leases that are wanted and not yet granted


# Between an agent and the head


class Join(Message):
    node: bytes
    spec: NodeSpec


class Admit(Message):
    process: bytes
    ticket: int
    user: str
    groups: list[str]
    request: Register


class ProcessGone(Message):
    process: bytes


class OpenApp(Message):
    """Comes before the application's first lease on a node."""

    app: bytes
    program: Program


class CloseApp(Message):
    app: bytes
