"""The Linux calls that a keeper needs. Importing `shoal.linux` would double the time that one takes to start."""

import ctypes
import os
import sys

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_SIGNAL_INFO = 128  # the size of `struct signalfd_siginfo`
_SETRESUID = {"x86_64": 117, "aarch64": 147, "riscv64": 147, "ppc64le": 164}.get(os.uname().machine)

_libc = ctypes.CDLL(None, use_errno=True)


def become_keeper() -> int:
    """Gives a descriptor for `take_signals`. The process must have begun with all signals blocked."""
    _libc.prctl(_PR_SET_NAME, b"shoal-keeper")
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0:
        signals: int = _libc.signalfd(-1, b"\xff" * 128, os.O_CLOEXEC)
        if signals >= 0:
            return signals
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def set_thread_uid(uid: int) -> None:
    """Set the real and effective ids of this thread alone. The C library's call sets those of all threads."""
    if _SETRESUID is None or sys.maxsize < 2**32:
        os.setresuid(uid, uid, -1)
    elif _libc.syscall(ctypes.c_long(_SETRESUID), ctypes.c_long(uid), ctypes.c_long(uid), ctypes.c_long(-1)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def take_signals(fd: int) -> list[int]:
    return memoryview(os.read(fd, 32 * _SIGNAL_INFO)).cast("I")[:: _SIGNAL_INFO // 4].tolist()


def read_proc(pid: int, name: str) -> bytes:
    """Nothing, if the process has gone or is not ours to look at."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def parent_of(pid: int) -> int:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else 0


def descendants(pid: int) -> list[int]:
    """Parents come before their children."""
    family = [pid]
    for parent in family:
        try:
            threads = os.listdir(f"/proc/{parent}/task")
        except OSError:
            continue
        for thread in threads:
            family += map(int, read_proc(parent, f"task/{thread}/children").split())
    return family[1:]
