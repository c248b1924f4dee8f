"""Unpacking the zips that `shoal.client.bundles` makes."""

import os
import zipfile
from typing import IO


def unpack(source: str | IO[bytes], folder: str) -> list[str]:
    """Gives the paths that it made. They keep their modes, except that their owner can always read and write."""
    paths = []
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            paths.append(archive.extract(member, folder))
            os.chmod(paths[-1], member.external_attr >> 16 & 0o777 | 0o600)
    return paths
