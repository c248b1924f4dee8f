"""Tasks and actors that many of the tests use."""

import os

import shoal
from tests.runtime.support import GLANCE_S


@shoal.remote
def echo(value=None):
    return value


@shoal.remote
def run(function, *args):
    return function(*args)


@shoal.remote
def hold(board, name="task", result=None):
    board.hold(name)
    return result


@shoal.remote
def fail(error):
    raise error


class Servant:
    """An actor that counts, and runs whatever it is given."""

    def __init__(self, count=0):
        self.count = count

    def add(self, amount=1):
        self.count += amount
        return self.count

    def pid(self):
        return os.getpid()

    def run(self, function, *args):
        return function(*args)

    def keep(self, value):
        self.kept = value

    def give(self):
        return self.kept


Actor = shoal.remote(Servant)


def stay_pending(*refs):
    return not shoal.wait(list(refs), timeout=GLANCE_S)[0]
