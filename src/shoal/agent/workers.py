"""The worker processes of one application on one node."""

import asyncio
import os
import socket
from collections.abc import Callable
from functools import partial

from shoal import linux
from shoal.agent.apps import Account, LocalApp
from shoal.agent.forkservers import ForkServer
from shoal.agent.output import Log, Pipe
from shoal.model.messages.cluster import Env, OpenApp, Output
from shoal.model.messages.leases import Address, Cause, End, Ending, Exited, Fork, Forked, Prepare, StartLease
from shoal.wire import tcp
from shoal.wire.channel import listen

_IDLE_SERVER = 10.0  # how long a fork server for other `env_vars` outlives its last worker


class Worker:
    def __init__(self, id: bytes, address: Address, env: Env, title: str, log: Log) -> None:
        self.id = id
        self.address = address
        self.env = env
        self.pid = 0  # until it is running
        self.cursor = linux.memory_file("shoal-cursor")
        self.pipes = [Pipe(log, partial(self._output, title, stderr)) for stderr in (False, True)]
        self.lease: StartLease | None = None
        self.reusable_for: object = None  # what a later lease must match; None if it ends with its first
        self.ending: Ending | None = None  # why it is exiting, if that is known beforehand
        self.timer: asyncio.TimerHandle | None = None

    def _output(self, title: str, stderr: bool, data: bytes) -> Output:
        return Output(self.pid, title, stderr, data)

    def set_timer(self, delay: float | None = None, action: Callable[["Worker"], None] | None = None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = asyncio.get_running_loop().call_later(delay, action, self) if delay and action else None


class Workers:
    def __init__(
        self, app: OpenApp, local: LocalApp, arena: int, node: str, on_exit: Callable[[Worker, Ending], None]
    ) -> None:
        self.program = app.program
        self.credentials = app.credentials
        self._local = local
        self._node = node
        self.by_id: dict[bytes, Worker] = {}
        self.idle: list[Worker] = []  # the most recently used is last
        self._arena = arena
        self._account: Account | None = None
        self._bundle: bytes | None = None
        self._on_exit = on_exit
        self._servers: dict[Env, ForkServer] = {}
        self._alive = 0  # fork servers that have not exited, those being stopped included
        self._on_closed: Callable[[], None] | None = None

    def warm_up(self, env: Env) -> ForkServer:
        """Raises `OSError` if this node lacks the account or the interpreter."""
        if env not in self._servers:
            self._account = Account.of(self._local.user)
            prepare = Prepare(self.program.folder, self._write_bundle(), secure=self.credentials is not None)
            server: ForkServer = ForkServer(
                self.program, env, self._account, self._on_news, lambda *exit: self._on_server_exit(env, server, *exit)
            )
            server.send(prepare)
            self._servers[env] = server
            self._alive += 1
        return self._servers[env]

    def _write_bundle(self) -> bytes | None:
        if self.program.bundle:
            path = os.path.join(os.fsencode(self._local.folder), b"code.zip")
            with open(path, "xb") as file:
                if self._account:
                    os.fchown(file.fileno(), self._account.uid, self._account.gid)
                file.write(self.program.bundle)
            self._bundle, self.program.bundle = path, b""
        return self._bundle

    def fork(
        self, id: bytes, path: str, hosts: tuple[str, str] | None, env: Env, title: str, *, kept: bool
    ) -> tuple[Worker, socket.socket]:
        """A new worker and the agent's end of its control socket. Both can be written to at once.

        `hosts` says where it listens for other nodes, and what they call that.
        """
        server = self.warm_up(env)
        listeners, address = [listen(path)], Address(os.fsencode(path))
        if self._account:
            self._account.give(path)
        if hosts:
            listeners.append(tcp.listen(hosts[0]))
            address = Address(address.path, hosts[1], listeners[1].getsockname()[1])
        ours, theirs = socket.socketpair()
        worker = self.by_id[id] = Worker(id, address, env, title, self._local.log)
        fds = [*(pipe.entrance for pipe in worker.pipes), theirs.detach(), os.dup(worker.cursor), os.dup(self._arena)]
        server.send(Fork(id, kept), [*fds, *(listener.detach() for listener in listeners)])
        return worker, ours

    def kill(self, worker: Worker) -> None:
        if server := self._servers.get(worker.env):
            server.send(End(worker.id))

    def close(self, on_closed: Callable[[], None]) -> None:
        self._on_closed = on_closed
        for server in self._servers.values():
            server.stop()
        if not self._alive:
            on_closed()

    def _on_news(self, news: Forked | Exited) -> None:
        if (worker := self.by_id.get(news.worker)) is None:
            return
        if isinstance(news, Forked):
            worker.pid = news.pid
        elif worker.pid:
            self._bury(worker, Ending(Cause.CRASHED, f"(pid {worker.pid}) {linux.describe_exit(news.code)}"))
        else:
            self._bury(
                worker, Ending(Cause.NO_WORKER, f"could not be forked: {self._node} is out of processes or memory")
            )

    def _on_server_exit(self, env: Env, server: ForkServer, code: int, last_words: str) -> None:
        self._alive -= 1
        if self._servers.get(env) is server:
            del self._servers[env]
            for worker in [worker for worker in self.by_id.values() if worker.env == env]:
                if worker.pid or code < 0:
                    ending = Ending(Cause.CRASHED, f"lost its fork server, which {linux.describe_exit(code)}")
                else:
                    ending = Ending(Cause.NO_WORKER, f"could not start on {self._node}. {last_words.rstrip('.')}")
                self._bury(worker, ending)
        if self._on_closed and not self._alive:
            self._on_closed()

    def _bury(self, worker: Worker, ending: Ending) -> None:
        for pipe in worker.pipes:
            pipe.close()
        self._on_exit(worker, ending)  # reads the worker's last messages, which still need to find it
        del self.by_id[worker.id]
        if worker in self.idle:
            self.idle.remove(worker)
        worker.set_timer()
        os.close(worker.cursor)
        os.unlink(worker.address.path)
        if worker.env != self.program.env_vars:
            asyncio.get_running_loop().call_later(_IDLE_SERVER, self._stop_if_unused, worker.env)

    def _stop_if_unused(self, env: Env) -> None:
        if env in self._servers and all(worker.env != env for worker in self.by_id.values()):
            self._servers.pop(env).stop()
