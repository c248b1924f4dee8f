"""Running `shoal dashboard` and Chromium, for the dashboard's benchmark, its picture and its tests."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Server:
    """A `shoal` command that serves until it is stopped."""

    def __init__(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "shoal", *arguments]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)

    def link(self) -> str:
        """The next that it prints."""
        assert self.process.stdout
        return next(word for line in self.process.stdout for word in line.split() if "://" in word)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        with self.process:
            self.process.terminate()


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    if not (path := shutil.which("chromium")):
        raise FileNotFoundError("This needs `chromium` on the PATH.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser
