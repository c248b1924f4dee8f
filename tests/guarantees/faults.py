"""Values that fail as they are pickled or unpickled. Workers import this module, so it imports nothing slow."""

import ctypes
import os
import resource
import sys

import shoal


class PlantedError(Exception):
    pass


def fail(how):
    if how == "exception":
        raise PlantedError("planted")
    if how == "StopIteration":
        raise StopIteration
    if how == "SystemExit":
        sys.exit(7)
    if how == "os._exit":
        os._exit(8)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


class Unpicklable:
    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        fail(self.how)


class Unloadable:
    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        return fail, (self.how,)


def raise_with(kind, how):
    raise PlantedError(kind(how))


class Plain:
    def __init__(self, value=None):
        pass

    def run(self, function, *args):
        return function(*args)


class Async:
    async def run(self, function, *args):
        return function(*args)


def run(function, *args):
    return function(*args)


def callee(kind):
    """Something with `.remote(function, *args)`."""
    if kind == "task":
        return shoal.remote(run).options(max_retries=0)
    cls = shoal.remote(Async if kind == "async actor" else Plain)
    return cls.options(max_concurrency=1 if kind == "actor" else 2).remote().run


def reply(board, number):
    if not number:
        board.hold("first")
    board.post("replies")
    return bytes([number]) * 90_000


class Streamer(Plain):
    def items(self, board, count):
        for number in range(count):
            yield reply(board, number)
