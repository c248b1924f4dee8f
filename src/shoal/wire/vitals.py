"""What a service can say about its own process and disks."""

import contextlib
import os
import resource
import shutil
from collections.abc import Iterable
from importlib import metadata

from shoal.model.messages.health import Disk, Vitals
from shoal.model.text import printable
from shoal.model.version import SHOAL_VERSION


def vitals(folders: Iterable[str]) -> Vitals:
    import psutil

    disks: dict[int, Disk] = {}  # by file system
    for folder in folders:
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(folder)
            disks.setdefault(os.stat(folder).st_dev, Disk(printable(folder), usage.free, usage.total))
    try:
        installed = metadata.version("shoal")
    except metadata.PackageNotFoundError:  # run from its source
        installed = SHOAL_VERSION
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Vitals(list(disks.values()), psutil.Process().num_fds(), limit, installed)
