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

from shoal import linux
from shoal.agent.apps import Account
from shoal.model.messages.attempts import OpenJob


class Snapshot:
    def __init__(self, folder: str, archive: int, *, untouched: bool) -> None:
        self.folder = folder
        self.archive = archive
        self.untouched = untouched  # known to hold nothing but the snapshot

    def close(self, *, in_use: bool, now: bool = False) -> None:
        os.close(self.archive)
        if self.untouched and not in_use:
            with contextlib.suppress(OSError):
                # Under another name, because the job may be opened again meanwhile.
                os.rename(self.folder, doomed := f"{self.folder}-{os.urandom(4).hex()}")
                if now:
                    shutil.rmtree(doomed)
                else:
                    asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, doomed, True)


class Snapshots:
    """With no `folder` they go among the machine's temporary files, to outlast an embedded cluster."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def open(self, job: OpenJob, account: Account | None) -> Snapshot:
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
        if account:
            account.give(folder)
        with open(linux.memory_file("shoal-snapshot"), "wb") as archive:
            archive.write(job.command.snapshot)
            return Snapshot(folder, os.dup(archive.fileno()), untouched=new)

    def expired(self, age: float, spared: Container[str | None]) -> list[str]:
        """Moves them out of the way of new attempts, and gives their paths to delete."""
        doomed = []
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(self._folder)) if self._folder else ():
                if entry.path not in spared and entry.stat().st_mtime < time.time() - age:
                    os.rename(entry.path, path := f"{entry.path[:-8]}{os.urandom(4).hex()}")
                    doomed.append(path)
        return doomed
