"""Starts and stops the cluster that a program keeps to itself."""

import os
import shutil
import subprocess
import sys

import msgspec

from shoal.client.session import decode_reply
from shoal.model.errors import ClusterError
from shoal.model.messages.cluster import EmbeddedOptions
from shoal.wire.codec import outcome
from shoal.wire.launch import python_command


def search_path() -> list[bytes]:
    return [os.fsencode(entry) for entry in sys.path]


class EmbeddedCluster:
    address = ""

    def __init__(self, options: EmbeddedOptions) -> None:
        # In a session of its own, it misses the terminal's Ctrl-C and outlives a kill of the program's process group.
        self._process = process = subprocess.Popen(
            python_command(os.fsencode(sys.executable), search_path(), "shoal.embedded"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                process.stdin.write(msgspec.msgpack.encode(options))
            with process.stdout:
                # The last line is ours: whatever the interpreter runs at start-up may have printed before it.
                reply = process.stdout.read().rpartition(b"\n")[2]
            if not reply:
                raise ClusterError("The embedded cluster failed to start. Its own error is printed above.")
            self.address = os.fsdecode(outcome(decode_reply(bytes.fromhex(reply.decode()))[1], bytes))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._process.terminate()
        if self._process.wait() and self.address:  # it was killed, and could not do this itself
            shutil.rmtree(os.path.dirname(self.address), ignore_errors=True)
