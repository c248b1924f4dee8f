"""What an engine runs for a node of a pool: `python -m shoal.agent.pooled [PARENT]`, with a ticket in its environment.

It trades the ticket for credentials, runs an agent in a home that lasts no longer, and turns SIGTERM into a drain.
With the id of its parent, it ends when that does.
"""

import contextlib
import os
import select
import signal
import sys
import tempfile
import time

import msgspec

from shoal import linux
from shoal.agent.tenure import DRAIN
from shoal.model.errors import ClusterError, ShoalError
from shoal.model.homes import Home
from shoal.model.messages.cluster import Credentials
from shoal.model.messages.services import AgentOptions, Membership, NodeOptions, Tenure
from shoal.model.pools import TICKET_VARIABLE, Ticket
from shoal.model.resources import UNIT
from shoal.model.tokens import Token
from shoal.wire.enrolment import enrol
from shoal.wire.launch import Service

_RETRY = 2.0


def offer(ticket: Ticket, folder: str) -> NodeOptions:
    """What the pool declares and the engine was asked for, whatever else the machine has."""
    spec, size = ticket.spec, ticket.spec.resources
    return NodeOptions(
        num_cpus=min(size.cpus // UNIT, int(os.environ.get("SLURM_CPUS_ON_NODE", size.cpus))),
        num_gpus=len(spec.gpus),
        memory=size.memory,
        resources={name: units / UNIT for name, units in size.custom},
        partition=spec.partition,
        labels=spec.labels,
        temp_dir=os.fsencode(folder),
    )


def _credentials(ticket: Ticket, parents: list[int]) -> Credentials:
    """The head may be restarting. `parents` become readable when the engine has stopped this node."""
    deadline = time.monotonic() + ticket.head_timeout
    while True:
        try:
            return enrol(ticket.head, Token.parse(ticket.token), ticket.spec.name)
        except ClusterError as error:
            if time.monotonic() + _RETRY > deadline:
                raise
            print(error, file=sys.stderr, flush=True)
        if select.select(parents, [], [], _RETRY)[0]:
            sys.exit(0)


def _run(ticket: Ticket, folder: str, parents: list[int]) -> int:
    os.chmod(folder, 0o700 if os.geteuid() else 0o711)  # as any home
    home = Home(folder)
    home.save(home.credentials, _credentials(ticket, parents))
    home.save(home.membership, Membership(head=ticket.head, name=ticket.spec.name, node=offer(ticket, folder)))
    tenure = Tenure(ticket.head_timeout, time.monotonic())
    options = AgentOptions(os.fsencode(folder), tenure, parent=os.getpid(), patient=True)
    agent = Service("shoal.agent.main", options)
    agent.ready(bytes)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        agent.process.send_signal(DRAIN)

    signal.signal(signal.SIGTERM, drain)
    try:
        select.select([linux.open_process(agent.process.pid), *parents], [], [])
    finally:
        code = agent.stop(linux.STOP_CLUSTER)
    return code


def main() -> int | str:
    ticket = msgspec.json.decode(os.environ.pop(TICKET_VARIABLE), type=Ticket)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until it has joined, there is nothing to drain
    linux.become_subreaper()
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shoal-node-", ignore_cleanup_errors=True))
        cleanup.callback(linux.end_descendants)  # jobs outlive an agent, for the next to adopt; here none will come
        try:
            return _run(ticket, folder, [linux.open_process(int(pid)) for pid in sys.argv[1:]])
        except ShoalError as error:
            return str(error)


if __name__ == "__main__":
    sys.exit(main())
