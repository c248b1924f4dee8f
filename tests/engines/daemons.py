"""Running an engine's daemons. All of this is for use under `tests/engines/isolated`."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PATIENCE = float(os.environ.get("SHOAL_TEST_PATIENCE", 240))  # a guard against hangs, far from any real wait


def until(condition, seconds=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not true after {seconds} s: {getattr(condition, '__code__', condition)}")
        time.sleep(0.2)
    return value


def kill_family(pid):
    """A process and its descendants, as if at one moment."""
    with suppress(psutil.NoSuchProcess):
        first = psutil.Process(pid)
        family = [first, *first.children(recursive=True)]
        for action in psutil.Process.suspend, psutil.Process.kill:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    action(process)


@contextmanager
def daemon(log: Path, *command, env=None):
    if not os.environ.get("SHOAL_ISOLATED"):
        raise RuntimeError("Engines are started only under tests/engines/isolated. Run `make test-engines`.")
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
        )
    try:
        yield process
    finally:
        kill_family(process.pid)
        process.wait()
