"""Carries what workers print to their program, in whole lines."""

import asyncio
import os
from collections.abc import Callable

from shoal.model.messages.cluster import Output
from shoal.wire.connection import Connection

_CHUNK = 65536
_PATIENCE = 0.1  # for the rest of a line


class Log:
    """One application's output. While its program does not read, its workers' pipes fill and they wait."""

    def __init__(self) -> None:
        self.connection: Connection | None = None
        self._paused: set[Pipe] = set()

    def attach(self, connection: Connection) -> None:
        self.connection = connection
        connection.on_flushed = connection.on_close = self._resume

    def write(self, pipe: "Pipe", output: Output) -> None:
        if self.connection and not self.connection.closed:
            self.connection.send(output)
            if self.connection.channel.backlog:
                pipe.pause()
                self._paused.add(pipe)

    def _resume(self) -> None:
        while self._paused:
            self._paused.pop().resume()

    def close(self) -> None:
        if self.connection and self.connection.channel.backlog:
            self.connection.on_flushed = self.connection.close
        elif self.connection:
            self.connection.close()


class Pipe:
    """One of a worker's two streams. `entrance` is for the worker, and whoever passes it on closes it."""

    def __init__(self, log: Log, wrap: Callable[[bytes], Output]) -> None:
        self._log = log
        self._wrap = wrap
        self._loop = asyncio.get_running_loop()
        self._fd, self.entrance = os.pipe()
        os.set_blocking(self._fd, False)
        self._partial = b""
        self._timer: asyncio.TimerHandle | None = None
        self.resume()

    def resume(self) -> None:
        if self._fd >= 0:
            self._loop.add_reader(self._fd, self._read)

    def pause(self) -> None:
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)

    def _read(self) -> None:
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return
        if not data:
            return self.pause()
        data = self._partial + data
        end = len(data) if len(data) > _CHUNK and b"\n" not in data else data.rfind(b"\n") + 1
        self._partial = data[:end]
        self._flush()
        self._partial = data[end:]
        if self._partial and not self._timer:
            self._timer = self._loop.call_later(_PATIENCE, self._flush)

    def _flush(self) -> None:
        if self._partial:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self._log.write(self, self._wrap(self._partial))
            self._partial = b""

    def close(self) -> None:
        self._read()  # one read empties a pipe
        self._flush()
        self.pause()
        os.close(self._fd)
        self._fd = -1
