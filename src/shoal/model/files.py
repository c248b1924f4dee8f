"""Reading the text files that people hand to Shoal."""

import gzip
import os
import zlib

from shoal.model.errors import ConfigError
from shoal.model.units import format_size


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    """The content of a file of at most `limit` bytes, unpacked if its name ends in `.gz`."""
    try:
        with gzip.open(path) if os.fspath(path).lower().endswith(".gz") else open(path, "rb") as file:
            data = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is larger than the limit of {format_size(limit)}.")
    return data


def read_utf8(path: str | os.PathLike[str], limit: int) -> str:
    data = read_bytes(path, limit)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
