"""Tasks and actors that the tests of clusters share."""

import os

import shoal


def here():
    return shoal.get_runtime_context().get_node_id()


def on(name, remote, /, **options):
    """The same task or actor, on the node that has the resource of this name."""
    return remote.options(resources={name: 1}, **options)


def node_id(cluster, name):
    return next(node.node_id for node in cluster.nodes if node.name == name)


@shoal.remote
def run(function, *args):
    return function(*args)


@shoal.remote
class Keeper:
    def __init__(self, value=None):
        self.value = value

    def keep(self, value):
        self.value = value

    def give(self):
        return self.value

    def run(self, function, *args):
        return function(*args)

    def pid(self):
        return os.getpid()
