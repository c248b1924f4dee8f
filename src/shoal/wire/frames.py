"""Messages on a byte stream: each is its length, then its bytes."""

import struct

MAX_FRAME = 2**31
PROCESS_FRAME = 2**29  # the limit for what a program or a worker sends to the services
SMALL_FRAME = 2**18  # the limit for a peer that has not yet said who it is

_HEADER = struct.Struct("<I")
_pack = _HEADER.pack
_unpack = _HEADER.unpack_from


class FrameError(ValueError):
    pass


def frame(payload: bytes) -> bytes:
    return _pack(len(payload)) + payload


class FrameDecoder:
    __slots__ = ("_needed", "_partial", "limit")

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self.limit = limit
        self._partial = bytearray()
        self._needed = 0  # the length at which `_partial` is worth another look

    def feed(self, data: bytes) -> list[bytes]:
        """The payloads that these bytes complete."""
        partial = self._partial
        if partial:
            partial += data
            if len(partial) < self._needed:
                return []
            data = bytes(partial)
            partial.clear()
        payloads = []
        start, length = 0, len(data)
        while start < length:
            end = start + 4
            if end <= length:
                end += _unpack(data, start)[0]
            if end > length:
                self._needed = end - start
                if self._needed > self.limit:
                    raise FrameError(f"A message of {self._needed:,} bytes is over the limit of {self.limit:,}.")
                partial += data[start:]
                break
            payloads.append(data[start + 4 : end])
            start = end
        return payloads
