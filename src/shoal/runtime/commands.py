"""How a freshly forked process becomes a command."""

import contextlib
import os
import signal
import sys
from typing import NoReturn

import msgspec

from shoal.model.messages.leases import Command

_decode = msgspec.msgpack.Decoder(Command).decode


def run(description: int) -> NoReturn:
    """`description` is a file with a `Command`. If that cannot start, the exit code is the one that a shell gives."""
    command = _decode(os.pread(description, os.fstat(description).st_size, 0))
    os.setsid()  # what it sends to its own process group then misses its keeper
    for signum in signal.valid_signals():
        if signal.getsignal(signum) is signal.SIG_IGN:  # Python ignores SIGPIPE, and a command would inherit that
            signal.signal(signum, signal.SIG_DFL)
    if command.cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, command.cores)
    if command.folder is not None:
        try:
            os.chdir(command.folder)
        except OSError as error:
            _fail("enter", command.folder, error, 126)
    try:
        os.execvpe(command.argv[0], command.argv, {**os.environb, b"PWD": os.getcwdb(), **command.environ})
    except OSError as error:
        _fail("run", command.argv[0], error, 127 if isinstance(error, FileNotFoundError) else 126)


def _fail(verb: str, path: bytes, error: OSError, code: int) -> NoReturn:
    print(f"shoal: cannot {verb} {os.fsdecode(path)!r}: {error.strerror}.", file=sys.stderr, flush=True)
    os._exit(code)
