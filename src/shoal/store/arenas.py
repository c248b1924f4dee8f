"""An agent's shared memory: one sparse arena for each application, within one budget for the node.

What does not fit goes to a file of its own in the spill folder, and is mapped from there. Nothing ever moves, so a
value's place can travel with it and reading needs no message.
"""

import contextlib
import os

from shoal import linux
from shoal.model import ids
from shoal.store.ranges import Ranges, rounded


def spill_path(folder: bytes, blob: bytes) -> bytes:
    return os.path.join(folder, blob.hex().encode())


class Arena:
    def __init__(self, capacity: int) -> None:
        self.fd = linux.memory_file("shoal", capacity)
        self.ranges = Ranges(capacity)
        self.blobs: dict[bytes, tuple[int | None, int]] = {}  # offset, or None on disk; size
        self.busy = False  # whether it has allocated since the last `trim`
        self.slack = False  # whether it may have pages that nothing uses
        self.sealed = False


class Arenas:
    def __init__(self, capacity: int, spill_dir: bytes) -> None:
        self.capacity = rounded(capacity)
        self.spill_dir = spill_dir
        self.used = 0
        self._arenas: dict[bytes, Arena] = {}

    def open(self, app: bytes) -> int:
        """The descriptor of an application's arena."""
        if app not in self._arenas:
            self._arenas[app] = Arena(self.capacity)
        return self._arenas[app].fd

    def seal(self, app: bytes) -> None:
        """Never again reuse or discard any of its pages."""
        self._arenas[app].sealed = True

    def close(self, app: bytes) -> None:
        """Its pages stay for whoever still has them mapped."""
        if app in self._arenas:
            for blob in list(self._arenas[app].blobs):
                self.free(blob)
            os.close(self._arenas.pop(app).fd)

    def allocate(self, blob: bytes, size: int) -> int | None:
        """An offset in the arena, or None if the writer must make the file."""
        arena = self._arenas[blob[ids.APP]]
        offset = arena.ranges.take(size) if self.used + size <= self.capacity else None
        if offset is not None:
            self.used += size
            arena.busy = True
        arena.blobs[blob] = offset, size
        return offset

    def free(self, blob: bytes) -> bool:
        """Whether it was a blob."""
        arena = self._arenas.get(blob[ids.APP])
        if arena is None or blob not in arena.blobs:
            return False
        offset, size = arena.blobs.pop(blob)
        if offset is None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(spill_path(self.spill_dir, blob))
            return True
        self.used -= size
        if not arena.sealed:
            arena.ranges.give(offset, size)
            arena.slack = True
        return True

    def trim(self) -> bool:
        """Give the kernel the free pages of arenas that have been quiet. True if some are left for next time."""
        for arena in self._arenas.values():
            if arena.slack and not arena.busy:
                arena.slack = False
                for start, end in [*arena.ranges.gaps.items(), (arena.ranges.top, self.capacity)]:
                    if start < end:
                        linux.discard_pages(arena.fd, start, end - start)
            arena.busy = False
        return any(arena.slack for arena in self._arenas.values())
