"""Opening NVIDIA's management library, where there is one."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def has_driver() -> bool:
    """Asked before `pynvml` is imported, which takes a hundred times as long."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def start() -> Any:
    """The `pynvml` module, started, or None without a working driver. Only the outermost start is slow."""
    if not has_driver():
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


@contextmanager
def opened() -> Iterator[Any]:
    """What `start` gives, for the length of a block."""
    library = start()
    try:
        yield library
    finally:
        if library:
            library.nvmlShutdown()
