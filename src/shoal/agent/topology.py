"""How this machine's cores and cards lie: NUMA nodes from sysfs, and the links between cards from NVML."""

import os
import re
from pathlib import Path

from shoal.model.nodes import NumaNode
from shoal.model.text import shown

NVLINK = "NVLink"
PCIE = "PCIe"
NVLINK_STRENGTH = 100  # for each link, so that one outranks any path over PCIe
BRIDGE_STRENGTH = 30

_SYS = Path("/sys")
_CPU_INFO = Path("/proc/cpuinfo")
_MAX_CPUS = 2**16


def numa_nodes() -> tuple[NumaNode, ...]:
    """The NUMA nodes on which this process may run. A kernel that shows none has one."""
    allowed = os.sched_getaffinity(0)
    model = _cpu_model()
    nodes = []
    for folder in (_SYS / "devices/system/node").glob("node[0-9]*"):
        if cpus := allowed.intersection(parse_cpus(read_text(folder / "cpulist"))):
            total = re.search(r"MemTotal:\s*(\d+) kB", read_text(folder / "meminfo"))
            memory = int(total[1]) * 1024 if total else 0
            nodes.append(NumaNode(int(folder.name.removeprefix("node")), tuple(sorted(cpus)), model, memory))
    return tuple(sorted(nodes, key=lambda node: node.id)) or (NumaNode(0, tuple(sorted(allowed)), model, all_memory()),)


def all_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def parse_cpus(text: str) -> tuple[int, ...]:
    """The cores in a list as the kernel writes it: `0-7,16-23`."""
    cpus: set[int] = set()
    for part in text.split(",") if text.strip() else ():
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CPUS:
            raise ValueError(f"{shown(text)} is not a list of cores. Write it like 0-7,16-23.")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(cpus))


def read_text(file: Path, limit: int = -1) -> str:
    """One of the kernel's files, or nothing if this kernel lacks it."""
    try:
        with file.open("rb") as stream:
            return os.fsdecode(stream.read(limit))
    except OSError:
        return ""


def _cpu_model() -> str:
    # The kernel writes this file core by core as it is read, which is slow on a large machine.
    found = re.search(r"^model name\s*: (.*)$", read_text(_CPU_INFO, 1024), re.MULTILINE)
    return found[1].strip() if found else ""
