"""Ways for a test and its tasks to wait for each other without going through Shoal.

Workers import this module, so it imports nothing slow.
"""

import contextlib
import os
import signal
import time
from pathlib import Path

PATIENCE_S = 30
# How long to watch for something that must not happen. Too short a time can hide a fault, but never fail a test.
GLANCE_S = 0.2


def eventually(condition):
    """Wait for `condition()` to give something true, and return that."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE_S, f"Still false after {PATIENCE_S} s: {condition}"
        time.sleep(min(0.003 + waited / 10, 0.05))  # asking often would take the CPU from what is being waited for
    return result


def is_running(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return False
    return state not in "ZX"


def wait_for_exit(*pids):
    eventually(lambda: not any(map(is_running, pids)))


class Board:
    """Notes that any process can post under a topic, and wait for."""

    def __init__(self, folder):
        self.folder = str(folder)

    def post(self, topic, note=None):
        """Post a note, by default this process's id, and return how many the topic now has."""
        with open(f"{self.folder}/{topic}", "a") as file:
            file.write(f"{os.getpid() if note is None else note}\n")
        return len(self.read(topic))

    def read(self, topic):
        try:
            lines = Path(self.folder, topic).read_text().splitlines()
        except FileNotFoundError:
            return []
        return [int(line) if line.isdigit() else line for line in lines]

    def wait(self, topic, count=1):
        eventually(lambda: len(self.read(topic)) >= count or self.read("closed"))
        return self.read(topic)

    def hold(self, name="task"):
        """Announce this process under `name`, and block until the test calls `release`."""
        self.post(name)
        self.wait(f"{name} released")

    def release(self, name="task"):
        self.post(f"{name} released")

    def close(self):
        """Release everything that still waits."""
        self.post("closed")


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
