"""A cluster of one, for one program: the head and an agent in a child process that ends when the program does.

It reads `EmbeddedOptions` from its standard input, and answers on its standard output with its address.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile

import msgspec

from shoal import linux
from shoal.agent import hardware
from shoal.agent.service import Agent
from shoal.head.service import HeadService
from shoal.model import config
from shoal.model.errors import ShoalError
from shoal.model.messages import Answer, Refusal
from shoal.model.messages.cluster import EmbeddedOptions
from shoal.store.arenas import Arenas
from shoal.wire.codec import answer, encode

_STORE_SHARE = 0.3  # of the machine's memory, as in Ray


def _start(options: EmbeddedOptions, cleanup: contextlib.ExitStack) -> Agent:
    policy = config.load(os.fsdecode(options.config)) if options.config else config.Config()
    spec = hardware.discover(
        socket.gethostname(),
        num_cpus=options.num_cpus,
        num_gpus=options.num_gpus,
        memory=options.memory,
        resources=options.resources,
    )
    spec = msgspec.structs.replace(spec, labels=options.labels or {})

    def private_folder(parent: bytes | None) -> str:
        if parent:
            os.makedirs(parent, exist_ok=True)
        within = os.path.abspath(os.fsdecode(parent)) if parent else None
        return cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shoal-", dir=within))

    folder = private_folder(options.temp_dir)
    spill_dir = private_folder(options.spill_dir) if options.spill_dir else folder
    cleanup.callback(linux.end_descendants)
    capacity = options.object_store_memory or int(hardware.usable_memory() * _STORE_SHARE)
    ours, theirs = socket.socketpair()
    HeadService(policy).accept(theirs)
    return Agent(spec, folder, Arenas(capacity, os.fsencode(spill_dir)), ours)


async def _serve(options: EmbeddedOptions, cleanup: contextlib.ExitStack) -> None:
    loop = asyncio.get_running_loop()
    over = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(signum, over.set)
    try:
        # Not a pipe: the program's own forked children would keep that open.
        loop.add_reader(os.pidfd_open(options.program), over.set)
    except ProcessLookupError:
        return
    reply: Answer | Refusal
    try:
        reply = answer(os.fsencode(_start(options, cleanup).address))
    except (ShoalError, ValueError, OSError) as error:
        reply = Refusal(type(error).__name__ if isinstance(error, ShoalError) else "ConfigError", str(error))
        over.set()
    with contextlib.suppress(BrokenPipeError):
        print("", encode(reply).hex(), sep="\n", end="")
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    await over.wait()


def main() -> None:
    from setproctitle import setproctitle

    setproctitle("shoal: cluster")
    linux.become_subreaper()
    linux.allow_many_files()
    if request := sys.stdin.buffer.read():
        with contextlib.ExitStack() as cleanup:
            asyncio.new_event_loop().run_until_complete(
                _serve(msgspec.msgpack.decode(request, type=EmbeddedOptions), cleanup)
            )
    os._exit(0)
