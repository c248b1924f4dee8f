"""Starting a service.

A service reads its options from its standard input, so nothing secret is among its arguments, and answers on its
standard output once it is ready.
"""

import signal
import subprocess
from typing import IO, TypeVar

import msgspec

from shoal.model.errors import ClusterError
from shoal.model.messages.services import ServiceOptions
from shoal.wire.codec import decode_reply, outcome
from shoal.wire.interpreter import own_command

T = TypeVar("T")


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

    def stop(self, signum: int = signal.SIGTERM) -> int:
        self.process.send_signal(signum)
        return self.process.wait()
