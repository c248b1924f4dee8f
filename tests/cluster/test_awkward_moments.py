"""Processes and nodes that stall or go at the worst time."""

import contextlib
import os
import signal
import time

import numpy as np
import psutil
import pytest

import shoal
from shoal.exceptions import ObjectLostError
from shoal.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.cluster.work import Keeper, here, on, run
from tests.runtime.support import PATIENCE_S, eventually, wait_for_exit

A, B = ({"name": name, "resources": {name: 100}} for name in "ab")


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_the_first_message_between_two_nodes_can_be_large(fresh):
    fresh(A, B)
    refs = shoal.get(on("a", run).remote(lambda: [shoal.put(1) for _ in range(34_000)]))
    assert shoal.get(on("b", run).remote(lambda refs: sum(shoal.get(refs)), refs)) == 34_000


def test_a_lease_ends_if_its_holder_goes_before_reaching_the_worker(fresh):
    cluster = fresh(A, B)
    holder = on("a", Keeper).remote()
    shoal.get([holder.pid.remote(), on("b", run, max_calls=1).remote(int)])
    eventually(lambda: shoal.available_resources()["CPU"] == 4)

    def take_and_release():
        ref = on("b", run).remote(int)
        pools = shoal.runtime.current.get().pools
        eventually(lambda: pools.leases)
        shoal.cancel(ref)
        eventually(lambda: not pools.leases)

    (fork_server,) = psutil.Process(cluster.nodes[1].pid).children()
    with paused(fork_server.pid):
        shoal.get(holder.run.remote(take_and_release))
        shoal.kill(holder)
    assert shoal.get(on("b", run, num_cpus=2).remote(int), timeout=PATIENCE_S) == 0
