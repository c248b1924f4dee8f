"""A process's access to its application's arena and spilled files."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from shoal import linux
from shoal.linux import ReadOnlyMapping
from shoal.model.errors import OutOfDiskError
from shoal.store.arenas import is_disk_full, spill_path
from shoal.store.copying import copy

_ALIGNMENT = 64
_WORTH_MAPPING = 2**20  # less is copied sooner, and a process may have only 65,530 mappings


def _starts(sizes: Sequence[int]) -> Iterator[int]:
    """Where each part of a blob begins, and then where the blob ends."""
    start = 0
    for size in sizes:
        yield start
        start += -(-size // _ALIGNMENT) * _ALIGNMENT
    yield start


def blob_size(sizes: Sequence[int]) -> int:
    return max(_starts(sizes))


class Views:
    def __init__(self, arena: int, spill_dir: bytes) -> None:
        size = os.fstat(arena).st_size
        self._spill_dir = spill_dir
        self._arena = os.dup(arena)
        self._writable = memoryview(mmap.mmap(arena, size))
        self._readable = ReadOnlyMapping(arena, size)
        # What exports each blob's buffer. It lives as long as any array or view that was made from it.
        self._live: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()

    def write(self, blob: bytes, offset: int | None, parts: Sequence[Sequence[bytes | memoryview]]) -> None:
        """Lay out parts, each given in pieces."""
        sizes = [sum(map(len, pieces)) for pieces in parts]
        if offset is None:
            return self._spill(blob, sizes, parts)
        for start, pieces in zip(_starts(sizes), parts, strict=False):
            start += offset
            for piece in pieces:
                copy(self._writable[start : start + len(piece)], piece)
                start += len(piece)

    def _spill(self, blob: bytes, sizes: list[int], parts: Sequence[Sequence[bytes | memoryview]]) -> None:
        try:
            with open(spill_path(self._spill_dir, blob), "xb") as file:
                for start, pieces in zip(_starts(sizes), parts, strict=False):
                    file.seek(start)
                    file.writelines(pieces)
                file.truncate(blob_size(sizes))
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise OutOfDiskError(
                f"A value of {sum(sizes):,} bytes fits neither in shared memory nor in {os.fsdecode(self._spill_dir)}. "
                "Drop refs that you no longer need, or raise object_store_memory."
            ) from None

    def read(self, blob: bytes, offset: int | None, sizes: Sequence[int], keep: object) -> list[memoryview]:
        """The parts, in place. `keep` stays alive for as long as anything can see them."""
        exporter = self._live.get(blob)
        if exporter is None:
            size = blob_size(sizes)
            mapping = self._readable
            if offset is None:
                with open(spill_path(self._spill_dir, blob), "rb") as file:
                    mapping = ReadOnlyMapping(file.fileno(), size)
            exporter = (ctypes.c_ubyte * size).from_address(mapping.address + (offset or 0))
            vars(exporter).update(mapping=mapping, keep=keep)
            self._live[blob] = exporter
        whole = memoryview(exporter).cast("B").toreadonly()
        return [whole[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)]

    def read_private(self, blob: bytes, offset: int | None, sizes: Sequence[int], keep: object) -> list[memoryview]:
        """Like `read`, but the parts can be written to, and no other reader sees that."""
        shared, size = self.read(blob, offset, sizes, keep), blob_size(sizes)
        if size < _WORTH_MAPPING:
            return [memoryview(bytearray(part)) for part in shared]
        lead = (offset or 0) % mmap.PAGESIZE
        if offset is None:
            with open(spill_path(self._spill_dir, blob), "rb") as file:
                mapping = linux.PrivateMapping(file.fileno(), size)
        else:
            mapping = linux.PrivateMapping(self._arena, lead + size, offset - lead)
        exporter = (ctypes.c_ubyte * size).from_address(mapping.address + lead)
        vars(exporter).update(mapping=mapping, keep=shared)  # pages that were never written to are still the blob's
        whole = memoryview(exporter).cast("B")
        return [whole[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)]

    def kept(self) -> list[Any]:
        """The `keep` of every blob that something can still see."""
        return [exporter.keep for exporter in list(self._live.values())]

    def close(self) -> None:
        """Views that users still hold keep their own mapping."""
        os.close(self._arena)
        del self._writable, self._readable, self._arena
