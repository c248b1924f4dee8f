"""Ids. Each begins with the id of what made it, so any id says where to send a message about it.

    node (6 bytes) + application (6) + serial (4)  =  process
    process + serial (6)                           =  call, or actor
    call + index (4)                               =  object

Random parts come from the kernel, so seeding `random` or NumPy has no effect on them.
"""

import os

NODE = slice(0, 6)
APP = slice(6, 12)
PROCESS = slice(0, 16)
CALL = slice(0, 22)


def random_id() -> bytes:
    """For a node or an application."""
    return os.urandom(6)


def process_id(node: bytes, app: bytes, serial: int) -> bytes:
    return node + app + serial.to_bytes(4)


def call_id(process: bytes, serial: int) -> bytes:
    return process + serial.to_bytes(6)


def object_id(process: bytes, serial: int, index: int = 0) -> bytes:
    return process + (serial << 32 | index).to_bytes(10)


def split_call(call: bytes) -> tuple[bytes, int]:
    """The process that made a call, and its serial there."""
    return call[PROCESS], int.from_bytes(call[PROCESS.stop : CALL.stop])
