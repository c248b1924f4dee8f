"""One workload on one system: the program that `runner` starts. It imports only the system that it measures."""

import fcntl
import importlib
import socket
import struct
import sys
from pathlib import Path
from types import ModuleType

from benchmarks.compare.measure import Effort

SYSTEMS = {"shoal": "on_ray_api", "ray": "on_ray_api", "dask": "on_dask", "pool": "on_pool", "ideal": "on_ideal"}
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def supports(system: str, workload: str) -> bool:
    return hasattr(_workloads(system), workload)


def _workloads(system: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.compare.{SYSTEMS[system]}")


def _main(system: str, workload: str, seconds: str, tasks: str, figure: str, isolated: str) -> None:
    if isolated == "True":
        with socket.socket() as control:  # a new namespace starts with its loopback down
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    workloads = _workloads(system)
    if workload == "first_result":
        value = workloads.first_result(system)
    else:
        with workloads.session(system) as session:
            value = getattr(workloads, workload)(session, Effort(float(seconds), int(tasks)))
    Path(figure).write_text(repr(value))


if __name__ == "__main__":
    _main(*sys.argv[1:])
