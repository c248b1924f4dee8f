"""How a keeper starts a command as its user."""

from __future__ import annotations

import errno
import os

from shoal.agent.keeper.linux import Spawner, set_thread_uid
from shoal.agent.keeper.terms import OOM_SCORE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shoal.agent.keeper.terms import Order

_NO_PROCESS = errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE


class CannotStart(Exception):
    """`code` is what a shell would exit with, or None if the fault is the node's."""

    def __init__(self, text: str, code: int | None = None) -> None:
        super().__init__(text)
        self.code = code


class Launcher:
    def __init__(self) -> None:
        self.nothing = os.open(os.devnull, os.O_RDONLY)
        self._command: _Command | None = None  # the last, which the elements of an array share
        self._cores = os.sched_getaffinity(0)
        self._own = self._latest = os.geteuid(), os.getegid(), os.getgroups()
        self._score_file = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        self._score = os.read(self._score_file, 16)

    def spawn(self, order: Order, streams: list[int]) -> int:
        """The command inherits much that `posix_spawn` cannot set, so this thread takes it on for a moment.

        Its saved user id stays the keeper's. `execve` overwrites that, so the command cannot go back to it.
        """
        account = order["account"] or self._own
        try:
            self._set_score(OOM_SCORE)
            if order["cores"]:
                _bind(order["cores"])
            os.umask(order["umask"])
            if account != self._latest:  # they mean nothing to root, so they can stay until the next account
                self._latest = -1, -1, []
                os.setgroups(account[2])
                os.setresgid(account[1], account[1], account[1])
                self._latest = account
            if order["account"]:
                set_thread_uid(account[0])
            key = order["job"], order["argv"], order["environ"], len(order["variables"])
            if not self._command or self._command.key != key:
                self._command = _Command(key)
            return self._command.spawn(order, streams)
        finally:
            if order["account"]:
                set_thread_uid(self._own[0])
            self._set_score(self._score)
            if order["cores"]:
                _bind(self._cores)
            os.umask(0o077)
            os.chdir("/")

    def _set_score(self, score: bytes) -> None:
        try:  # noqa: SIM105
            os.pwrite(self._score_file, score, 0)
        except OSError:
            pass  # some sandboxes forbid it


def _bind(cores: set[int] | tuple[int, ...]) -> None:
    try:  # noqa: SIM105
        os.sched_setaffinity(0, cores)
    except OSError:
        pass  # they have been taken from this node since it started


class _Command:
    def __init__(self, key: tuple[int, list[bytes], bytes, int]) -> None:
        self.key = _, argv, inherited, more = key
        environ = inherited.split(b"\0") if inherited else []
        self._spawner = Spawner(argv, environ, more)
        self._path = next((each[5:] for each in environ if each.startswith(b"PATH=")), os.defpath.encode())
        self._program = b""  # remembered for one job, as a shell does for a session

    def spawn(self, order: Order, streams: list[int]) -> int:
        name, node, variables = order["argv"][0], order["node"], order["variables"]
        try:
            if (folder := _enter(order["folder"], *order["other_folders"])) != order["folder"]:
                variables = [b"PWD=" + folder if each.startswith(b"PWD=") else each for each in variables]
        except OSError as error:
            of_job = error.errno == errno.ENOENT and order["job"] > 0
            advice = ". Submit from a folder that the nodes share, or use --snapshot" * of_job
            text = f"could not enter {os.fsdecode(order['folder'])!r} on {node}: {error.strerror}{advice}"
            raise CannotStart(text, 126) from None
        try:
            if not os.access(self._program, os.X_OK):
                self._program = _find(name, self._path)
            return self._spawner.spawn(self._program, variables, streams, order["terminal"])
        except OSError as error:
            code = None if error.errno in _NO_PROCESS else 127 if error.errno == errno.ENOENT else 126
            advice = ". A script needs a first line like #!/bin/sh" * (error.errno == errno.ENOEXEC)
            raise CannotStart(
                f"could not run {os.fsdecode(name)!r} on {node}: {error.strerror}{advice}", code
            ) from None


def _enter(folder: bytes, *others: bytes) -> bytes:
    try:
        os.chdir(folder)
    except OSError:
        if not others:
            raise
        return _enter(*others)
    return folder


def _find(name: bytes, path: bytes) -> bytes:
    """As a shell does: the first that can be run, or else one that cannot, so that the error says why."""
    if b"/" in name:
        return name
    folders = path.split(b":")
    for mode in (os.X_OK, os.F_OK):
        for folder in folders:
            if os.access(candidate := (folder or b".") + b"/" + name, mode) and not os.path.isdir(candidate):
                return candidate
    raise OSError(errno.ENOENT, "there is no such command on its PATH")
