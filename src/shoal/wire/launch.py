"""Starting Shoal's own processes.

A service reads its options from its standard input, so nothing secret is among its arguments, and answers on its
standard output once it is ready.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, TypeVar

import msgspec

from shoal.model.errors import ClusterError
from shoal.model.messages.services import ServiceOptions
from shoal.model.version import SHOAL_VERSION
from shoal.wire.codec import decode_reply, outcome

T = TypeVar("T")

VERSION = f"Python {sys.version_info.major}.{sys.version_info.minor} with Shoal {SHOAL_VERSION}"


def search_path() -> list[bytes]:
    return [os.fsencode(os.path.abspath(entry)) for entry in sys.path]


def python_command(python: bytes, version: str, path: Sequence[bytes], module: str) -> list[bytes]:
    """Run `module.main()`, unbuffered, with a program's interpreter and `sys.path`, and an empty `__main__`."""
    code = f"""import sys
def check(found):
    if not {version!r}.startswith(found):
        sys.exit("The program has %s, but %s has %s." % ({version!r}, sys.executable, found.strip()))
check("Python %d.%d " % sys.version_info[:2])
sys.path[:], sys.argv[1:] = sys.argv[1:], []
import shoal
check("Python %d.%d with Shoal " % sys.version_info[:2] + shoal.__version__)
from {module} import main
main()"""
    return [python, b"-u", b"-c", code.encode(), *path]


def own_command(module: str) -> list[bytes]:
    return python_command(os.fsencode(sys.executable), VERSION, search_path(), module)


class Service:
    """A service that is starting. It has a session of its own, so it misses Ctrl-C and kills of our process group."""

    def __init__(self, module: str, options: ServiceOptions, log: IO[bytes] | None = None) -> None:
        self._log = log
        self.process = subprocess.Popen(
            own_command(module), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
        )
        assert self.process.stdin
        with self.process.stdin as stdin:
            stdin.write(msgspec.msgpack.encode(options))

    def ready(self, kind: type[T]) -> T:
        """Wait for its answer. If that is an error, the service has been stopped."""
        assert self.process.stdout
        try:
            with self.process.stdout as stdout:
                # The last line is ours: whatever the interpreter runs at start-up may have printed before it.
                reply = stdout.read().rpartition(b"\n")[2]
            if not reply:
                where = f"in {self._log.name}" if self._log else "above"
                raise ClusterError(f"A service of Shoal failed to start. Its own error is {where}.")
            return outcome(decode_reply(bytes.fromhex(reply.decode()))[1], kind)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait()
