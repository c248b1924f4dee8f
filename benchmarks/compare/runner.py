"""Runs each trial in a fresh process, where only loopback exists, and clears up after it."""

import functools
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.compare import trial
from benchmarks.compare.measure import Effort
from shoal.linux import become_subreaper, end_descendants

_LISTEN_ON_TCP = ("ray", "dask")
_TIMEOUT_S = 600


class TrialError(Exception):
    """A trial could not run, or gave no figure."""


def run(system: str, workload: str, effort: Effort) -> float:
    """Measure, and leave nothing running. The caller must have no other child processes."""
    isolation = _isolation()
    if not isolation and system in _LISTEN_ON_TCP:
        raise TrialError(
            f"{system} opens ports to anyone, so it runs only in a network namespace, and `unshare --net` fails here. "
            "Allow user namespaces, run as root, or choose --systems shoal pool ideal."
        )
    become_subreaper()
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        figure, log = Path(folder, "figure"), Path(folder, "log")
        arguments = [system, workload, effort.seconds, effort.tasks, figure, bool(isolation)]
        environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        try:
            with log.open("w") as output:
                subprocess.run(
                    [*isolation, sys.executable, "-m", trial.__name__, *map(str, arguments)],
                    env=os.environ | environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=_TIMEOUT_S,
                    check=True,
                )
        except subprocess.SubprocessError as error:
            raise TrialError(f"{error}\n{log.read_text(errors='replace')[-3000:]}") from None
        finally:
            end_descendants()
        return float(figure.read_text())


@functools.cache
def _isolation() -> list[str]:
    """The command that runs another where only loopback exists, or nothing if this user cannot."""
    for command in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"]):
        with suppress(FileNotFoundError):
            if subprocess.run([*command, "true"], stderr=subprocess.DEVNULL).returncode == 0:
                return command
    return []
