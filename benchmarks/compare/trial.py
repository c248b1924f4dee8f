"""One workload on one system: the program that `runner` starts. It imports only the system that it measures."""

import fcntl
import importlib
import socket
import struct
import sys
from pathlib import Path
from types import ModuleType

from benchmarks.compare.measure import Effort

_RAY_API = ("on_ray_api", "on_ray_cluster", "interfaces.on_ray_util", "interfaces.on_process_pool")
SYSTEMS = {
    "shoal": (*_RAY_API, "interfaces.on_executor", "interfaces.on_joblib"),
    "ray": _RAY_API,
    "dask": ("on_dask",),
    "pool": ("on_pool", "interfaces.on_process_pool", "interfaces.on_executor"),
    "loky": ("interfaces.on_joblib",),
    "ideal": ("on_ideal", "on_bare_tls"),
}
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def supports(system: str, workload: str) -> bool:
    return _module(system, workload) is not None


def _module(system: str, workload: str) -> ModuleType | None:
    modules = (importlib.import_module(f"benchmarks.compare.{name}") for name in SYSTEMS[system])
    return next((module for module in modules if hasattr(module, workload)), None)


def _main(system: str, workload: str, seconds: str, tasks: str, figure: str, isolated: str) -> None:
    if isolated == "True":
        with socket.socket() as control:  # a new namespace starts with its loopback down
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    workloads = _module(system, workload)
    assert workloads
    if workload == "first_result":
        value = workloads.first_result(system)
    else:
        with workloads.session(system) as session:
            value = getattr(workloads, workload)(session, Effort(float(seconds), int(tasks)))
    Path(figure).write_text(repr(value))


if __name__ == "__main__":
    _main(*sys.argv[1:])
