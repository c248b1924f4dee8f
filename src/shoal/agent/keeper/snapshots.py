"""A keeper's part in snapshots: unpacking one as its user, and seeing whether the job has written in it."""

import encodings.cp437  # noqa: F401  `zipfile` would import it later, as a user who may not be able to read it
import fcntl
import os
import time

from shoal.agent.keeper.launch import CannotStart
from shoal.model.archives import unpack

_STAMP = "unpacked"  # made last. Every file that came from the snapshot has the same time as this


def prepare(folder: str, archive: int, account: tuple[int, int, list[int]] | None) -> None:
    """Other attempts of the job may be doing the same."""
    if os.path.exists(os.path.join(folder, _STAMP)):
        return
    complaints, entrance = os.pipe()
    if not (pid := os.fork()):
        try:
            if account:
                os.setgroups(account[2])
                os.setgid(account[1])
                os.setuid(account[0])
            _unpack(folder, archive)
            os._exit(0)
        except Exception as error:
            os.write(entrance, str(error).encode(errors="replace")[:500])
        finally:
            os._exit(1)
    os.close(entrance)
    with open(complaints, "rb") as file:
        complaint = file.read().decode(errors="replace")
    if os.waitpid(pid, 0)[1]:
        raise CannotStart(f"could not unpack its snapshot in {folder}: {complaint or 'the process was killed'}")


def _unpack(folder: str, archive: int) -> None:
    os.chdir(folder)
    fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
    if os.path.exists(_STAMP):
        return
    with open(archive, "rb") as file:
        paths = unpack(file, ".")
    stamp = int(time.time()) - 1
    open(draft := f"{_STAMP}.new", "wb").close()
    for path in (*paths, draft):
        os.utime(path, (stamp, stamp))
    os.rename(draft, _STAMP)


def has_results(folder: str) -> bool:
    try:
        stamp, folders = os.lstat(os.path.join(folder, _STAMP)).st_mtime_ns, [folder]
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        if entry.stat(follow_symlinks=False).st_mtime_ns != stamp:
                            return True
                    elif entry.name != "__pycache__":
                        folders.append(entry.path)
    except OSError:
        return True
    return False
