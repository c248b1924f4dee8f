"""What every system's workers run. It imports next to nothing, so that it adds nothing to a worker's start."""

import time


def echo(value: int) -> int:
    return value


def increment(value: int) -> int:
    return value + 1


def kilobyte(_: int) -> bytes:
    return bytes(1000)


def pattern(size: int) -> object:
    """An array in which a piece that is missing or out of place shows."""
    import numpy as np

    return np.arange(size // 8, dtype=np.int64)


def spin(seconds: float) -> None:
    """Keep a core busy. A sleep would overshoot the shortest lengths by as much again."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def occupy() -> None:
    time.sleep(3600)


class Echo:
    def echo(self, value: int) -> int:
        return value


class AsyncEcho:
    async def echo(self, value: int) -> int:
        return value
