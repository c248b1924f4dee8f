"""Running an engine's daemons. All of this is for use under `tests/engines/isolated`."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

PATIENCE = float(os.environ.get("SHOAL_TEST_PATIENCE", 60))


def until(condition, seconds=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not true after {seconds} s: {getattr(condition, '__code__', condition)}")
        time.sleep(0.2)
    return value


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
        process.kill()
        process.wait()
