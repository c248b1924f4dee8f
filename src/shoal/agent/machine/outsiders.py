"""Finding the compute processes outside Shoal that run on a card."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shoal.agent.machine.topology import read_text
from shoal.model.text import printable

_PROCESSES = Path("/proc")

# NVML leaves out processes that only draw. These may also hold a compute context, to encode video or to serve clients.
# The kernel keeps 15 characters of a name.
_HARMLESS = {
    name[:15]
    for name in (
        *("X", "Xorg", "Xwayland", "Xvnc", "Xdcv"),
        *("gnome-shell", "mutter", "kwin_wayland", "kwin_x11", "sway", "weston", "Hyprland", "gamescope"),
        *("gnome-remote-desktop-daemon", "dcvagent", "nxnode.bin", "sunshine"),
        "nvidia-cuda-mps-server",  # its clients are counted instead
    )
}


def outsider(nvml: Any, handle: object, *, leased: bool, program: int | None, keepers: Iterable[int] = ()) -> str:
    """One such process in words, or nothing. Descendants of this agent or of `keepers` are inside, as is `program`.

    In a container, NVML may give the host's process ids, which mean nothing here. Such a process is taken to be a
    lease's own if the card is `leased`.
    """
    for pid in sorted(_compute_processes(nvml, handle) - {program}):
        name, parent = _status(pid)
        if parent is None:
            if not leased:
                return f"pid {pid}"
        elif name not in _HARMLESS and {os.getpid(), *keepers}.isdisjoint(_lineage(parent)):
            return f"{printable(name)}, pid {pid}"
    return ""


def _compute_processes(nvml: Any, handle: object) -> set[int]:
    pids: set[int] = set()
    for query in (nvml.nvmlDeviceGetComputeRunningProcesses, nvml.nvmlDeviceGetMPSComputeRunningProcesses):
        with suppress(nvml.NVMLError):  # some cards and drivers cannot say
            pids.update(process.pid for process in query(handle))
    return pids


def _status(pid: int) -> tuple[str, int | None]:
    """A process's name and parent, or no parent if it cannot be seen."""
    before, _, after = read_text(_PROCESSES / str(pid) / "stat").rpartition(")")
    return before.partition("(")[2], int(after.split()[1]) if after else None


def _lineage(pid: int | None) -> Iterator[int]:
    while pid:
        yield pid
        pid = _status(pid)[1]
