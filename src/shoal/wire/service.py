"""The life of a service process, which `shoal.wire.launch` starts."""

import asyncio
import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import msgspec

from shoal import linux
from shoal.model.errors import ClusterError, ShoalError
from shoal.model.messages import Answer, Refusal
from shoal.model.messages.services import ServiceOptions
from shoal.model.text import printable
from shoal.wire.codec import answer, encode

Options = TypeVar("Options", bound=ServiceOptions)

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
MAX_LOG = 2**24  # bytes
_LOG_CHECK = 10.0


class Life:
    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()
        self.over = asyncio.Event()
        self.signalled = False  # to stop; this is noted even while the loop is held up

    def on_signal(self, signum: int, action: Callable[[], None]) -> None:
        asyncio.get_running_loop().add_signal_handler(signum, action)

    async def pause(self, seconds: float) -> bool:
        """Whether the life has ended by then."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.over.wait(), seconds)
        return self.over.is_set()

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """In the background. If it raises, so does the service."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda task: self.over.set() if not task.cancelled() and task.exception() else None)
        self.cleanup.callback(lambda: task.result() if task.done() else task.cancel())

    def be_alone(self, path: str, what: str) -> None:
        lock = self.cleanup.enter_context(open(path, "wb"))  # noqa: SIM115
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ClusterError(
                f"{what} is already running in {os.path.dirname(path)}. `shoal down` stops it."
            ) from None


Start = Callable[[Options, Life], Awaitable[object]]


def serve(title: str, start: Start[Options], options: Options, on_ready: Callable[[object], None]) -> None:
    """Run a service in this process until it is told to stop. A failure to start is raised."""
    from setproctitle import setproctitle

    async def live() -> None:
        loop, life = asyncio.get_running_loop(), Life()
        for signum in STOP_SIGNALS:
            life.on_signal(signum, life.over.set)
            signal.signal(signum, lambda *_: setattr(life, "signalled", True))  # the loop still hears of it
        if options.parent:  # not by a pipe: the parent's own forked children would keep that open
            loop.add_reader(linux.open_process(options.parent), life.over.set)
        with life.cleanup:
            on_ready(await start(options, life))
            await life.over.wait()

    setproctitle(f"shoal: {title}")
    linux.become_subreaper()
    linux.allow_many_files()
    os.umask(0o077)
    asyncio.new_event_loop().run_until_complete(live())


def serve_as_child(title: str, start: Start[Options], kind: type[Options]) -> None:
    def say(reply: Answer | Refusal) -> None:
        with contextlib.suppress(BrokenPipeError):
            print("", encode(reply).hex(), sep="\n", end="")
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())

    if request := sys.stdin.buffer.read():
        options = msgspec.msgpack.decode(request, type=kind)
        try:
            serve(title, start, options, lambda value: say(answer(value)))
        except (ShoalError, ValueError, OSError) as error:
            say(Refusal(type(error).__name__ if isinstance(error, ShoalError) else "ConfigError", str(error)))
            if options.patient:  # it has begun again, so nobody reads its answer
                log(str(error))
            os._exit(1)
    os._exit(0)


def log(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), printable(text), file=sys.stderr)


def keep_log_short(path: str) -> None:
    """From now on, whenever standard error is this file and it has grown long, it becomes `path`.1 and begins anew."""
    asyncio.get_running_loop().call_later(_LOG_CHECK, keep_log_short, path)
    with contextlib.suppress(OSError):
        if (found := os.fstat(2)).st_size > MAX_LOG and os.path.samestat(found, os.stat(path)):
            with open(f"{path}.new", "ab") as fresh:  # first, since a full disk may refuse it
                os.replace(path, f"{path}.1")
                os.replace(fresh.name, path)
                os.dup2(fresh.fileno(), 2)
