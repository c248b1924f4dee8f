"""Opening NVIDIA's management library, where there is one."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


def driver_state() -> tuple[str, str]:
    """The driver's version, and what is wrong with it. A machine with no NVIDIA card has neither."""
    if not has_driver():
        return "", "libnvidia-ml.so.1 cannot be loaded" if os.path.exists("/dev/nvidiactl") else ""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotSupported):
                    pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index))  # fails for a lost card
            return str(pynvml.nvmlSystemGetDriverVersion()), ""
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return "", str(error)
