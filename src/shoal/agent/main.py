"""A standing agent: finding its head, and finding it again."""

import asyncio
import contextlib
import os
import signal
import socket

import msgspec

from shoal import linux
from shoal.agent.service import Agent
from shoal.model.errors import ClusterError, ConfigError
from shoal.model.homes import Home
from shoal.model.messages.cluster import Credentials, Shutdown
from shoal.model.messages.membership import Joined
from shoal.model.messages.services import AgentOptions, Membership
from shoal.wire import tcp, tls
from shoal.wire.enrolment import reach
from shoal.wire.interpreter import own_command
from shoal.wire.service import STOP_SIGNALS, Life, log, serve_as_child

_RETRY = 1.0
_JOIN_TIMEOUT = 30.0


async def start(options: AgentOptions, life: Life) -> bytes:
    """Gives the node's id."""
    home = Home(options.home)
    if not os.path.exists(home.membership):
        raise ConfigError(f"This machine has not joined a cluster: there is no {home.membership}. Run `shoal join`.")
    membership, credentials = home.load(home.membership, Membership), home.load(home.credentials, Credentials)
    again = life.cleanup.enter_context(contextlib.ExitStack())  # runs after all else has been cleaned up
    life.be_alone(home.file("agent.lock"), "An agent")
    agent = Agent(membership.name, membership.node, life.cleanup, shared=not os.geteuid())
    agent.residents.address = home.agent

    def on_leave(reason: Shutdown | None) -> None:
        log(reason.reason if reason else "The head has gone. Ending this node's work, and waiting for it to return.")
        if reason is None and not life.over.is_set():
            again.callback(_begin_again, options, life)
        life.over.set()

    sock = await _reach(membership.head, options.patient, life)
    if sock is None:
        return b""
    if sock.family != socket.AF_UNIX:
        own = sock.getsockname()[0]
        public = socket.gethostbyname(membership.host) if membership.host else own
        agent.open_to_nodes(credentials, "0.0.0.0" if membership.host else own, public, sock.getpeername()[0])
    elif membership.listen:
        host, _ = tcp.split_address(membership.listen)
        everywhere = tcp.is_wildcard(host)
        agent.open_to_nodes(credentials, host, "" if everywhere else host, "127.0.0.1" if everywhere else host)
    agent.on_leave = on_leave
    context = tls.context(credentials, server=False)
    agent.join(tls.TlsChannel(sock, context, lambda peer: peer.role == "head", blocking=False))
    await asyncio.wait([agent.joined], timeout=_JOIN_TIMEOUT)
    reply = agent.joined.result() if agent.joined.done() else None
    if isinstance(reply, Joined):
        life.cleanup.callback(os.unlink, home.agent)
        log(f"Joined {membership.head} as {membership.name}.")
    elif reply or not options.patient:
        text = f"What answers at {membership.head} is not the cluster that this machine joined. Run `shoal join` again."
        raise ClusterError(reply.reason if reply else text)
    else:
        await asyncio.sleep(_RETRY)
        on_leave(None)
    return agent.node


async def _reach(head: str, patient: bool, life: Life) -> socket.socket | None:
    while not life.over.is_set():
        try:
            return reach(head)
        except ClusterError:
            if not patient:
                raise
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(life.over.wait(), _RETRY)
    return None


def _begin_again(options: AgentOptions, life: Life) -> None:
    """As a fresh program in the same process, so that nothing of the last life is left."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    if life.signalled:
        return
    with open(linux.memory_file("shoal-options"), "r+b") as request, open(os.devnull, "wb") as nowhere:
        request.write(msgspec.msgpack.encode(msgspec.structs.replace(options, patient=True)))
        request.seek(0)
        os.dup2(request.fileno(), 0)
        os.dup2(nowhere.fileno(), 1)
    command = own_command(__name__)
    os.execv(command[0], command)


def main() -> None:
    serve_as_child("agent", start, AgentOptions)
