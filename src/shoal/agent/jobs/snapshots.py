"""The folders that jobs' snapshots are unpacked in: one for each job, which all its attempts on this node share.

One that the job has written in may hold results, so it stays for as long as a log does.
"""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
from _blake2 import blake2b
from collections.abc import Container
from dataclasses import dataclass

from shoal import linux
from shoal.agent.sharing import hand_over
from shoal.model.messages.attempts import OpenJob


@dataclass
class Snapshot:
    folder: str
    archive: int
    untouched: bool  # known to hold nothing but the snapshot


class Snapshots:
    """With no `folder` they go among the machine's temporary files, to outlast an embedded cluster."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def open(self, job: OpenJob) -> Snapshot:
        """Raises `OSError`."""
        if self._folder:
            os.makedirs(self._folder, exist_ok=True)
            os.chmod(self._folder, 0o711)
            digest = blake2b(job.command.snapshot, digest_size=6)
            digest.update(os.fsencode(job.user))
            folder = os.path.join(self._folder, f"{job.job}-{digest.hexdigest()}")
            if new := not os.path.exists(folder):
                os.mkdir(folder, 0o700)
            os.utime(folder)
        else:
            folder, new = tempfile.mkdtemp(prefix="shoal-snapshot-"), True
        hand_over(folder, job.user)
        with open(linux.memory_file("shoal-snapshot"), "wb") as archive:
            archive.write(job.command.snapshot)
            return Snapshot(folder, os.dup(archive.fileno()), untouched=new)

    def close(self, snapshot: Snapshot, *, in_use: bool) -> None:
        os.close(snapshot.archive)
        if snapshot.untouched and not in_use:
            self._delete(snapshot.folder)

    def expire(self, age: float, spared: Container[str | None]) -> None:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(self._folder)) if self._folder else ():
                if entry.path not in spared and entry.stat().st_mtime < time.time() - age:
                    self._delete(entry.path)

    def _delete(self, folder: str) -> None:
        if not self._folder:  # nothing would finish the work if this process exited
            return shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            # Under another name, because the job may be opened again meanwhile.
            os.rename(folder, doomed := os.path.join(self._folder, f"deleted-{os.urandom(4).hex()}"))
            asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, doomed, True)
