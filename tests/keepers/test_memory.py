import asyncio
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import shoal
from shoal.agent.machine import hardware
from shoal.agent.work.memory import Memory, Room, Work, choose_victim
from shoal.exceptions import ActorDiedError, OutOfMemoryError
from tests.leases.support import ending, lease
from tests.runtime.support import PATIENCE_S

MIB, GIB = 2**20, 2**30
HOG = [sys.executable, "-S", "-c", "import time; data = b'x' * 2**26; time.sleep(1000)"]


@pytest.fixture(scope="module")
def cluster():
    shoal.shutdown()
    with shoal.init(num_cpus=4, memory=4 * GIB) as context:
        yield context


def test_a_task_over_its_request_is_killed_and_told_so(cluster):
    @shoal.remote(memory=40 * MIB, max_retries=0)
    def hog():
        subprocess.run(HOG)

    with pytest.raises(OutOfMemoryError, match=r"for using [\d.]+ MiB of memory, when it had asked for 40 MiB"):
        shoal.get(hog.remote())


def test_a_worker_serves_other_amounts_of_memory_and_what_it_kept_is_not_held_against_them(cluster):
    def keep(size, seconds=0):
        vars(sys).setdefault("kept", []).append(b"x" * size)
        time.sleep(seconds)
        return os.getpid()

    def run(memory, *args):  # all the CPUs, so that each lease ends before the next
        task = shoal.remote(keep).options(memory=memory * MIB, num_cpus=4, max_retries=0)
        return shoal.get(task.remote(*args))

    first = run(200, 60 * MIB)
    assert run(110, 70 * MIB, 0.5) == first  # long enough to be measured
    with pytest.raises(OutOfMemoryError, match="asked for 110 MiB"):
        run(110, 70 * MIB, PATIENCE_S)
    assert run(200, 60 * MIB) != run(50, 0)


def test_an_actor_is_killed_alone_and_not_for_shared_objects_or_forked_pages(cluster):
    @shoal.remote(memory=90 * MIB)
    class Holder:
        def share(self, array):
            self.array, self.own = array, b"x" * (30 * MIB)
            for _ in range(4):
                if not os.fork():
                    time.sleep(1000)
            return int(array.sum())

        def grow(self):
            self.own = b"x" * (100 * MIB)
            time.sleep(1000)

        def score(self):
            with open("/proc/self/oom_score_adj") as file:
                return int(file.read())

    modest, greedy = Holder.remote(), Holder.remote()
    assert shoal.get(modest.share.remote(shoal.put(np.ones(100 * MIB, np.uint8)))) == 100 * MIB
    with pytest.raises(ActorDiedError, match="asked for 90 MiB"):  # by when both have been measured
        shoal.get(greedy.grow.remote())
    assert shoal.get(modest.score.remote()) == 1000


@pytest.mark.parametrize("fd", ["-1", "os.open('/dev/shm', os.O_TMPFILE | os.O_RDWR)"])
def test_shared_memory_that_is_not_shoals_counts(cluster, fd):
    source = f"""import mmap, os, time
fd = {fd}
fd < 0 or os.ftruncate(fd, 2**26)
data = mmap.mmap(fd, 2**26)
data[::4096] = bytes(2**14)
time.sleep(1000)"""
    with shoal.JobClient(cluster.address) as jobs:
        job = jobs.wait(jobs.submit([sys.executable, "-S", "-c", source], memory="40M"), PATIENCE_S)
    assert "when it had asked for 40 MiB" in job.reason


def test_a_frameworks_command_is_held_to_its_lease(cluster):
    with shoal.Application("hog", address=cluster.address) as app:
        app.launch(lease(app, memory="40MiB"), HOG)
        assert ending(app).status == shoal.ExitStatus.OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("free", "asked_and_used", "victim"),
    [
        (3, [(0, 50)], None),  # not short
        (1, [(40, 41), (1, 5), (0, 3)], 1),  # the furthest over, not the largest
        (1, [(40, 39), (8, 8)], None),  # all keep their word
        (0, [(40, 39), (0, 1)], None),  # too little to end the shortage
        (1.99, [(0, 0.02)], None),  # too little to have caused it
    ],
)
def test_who_goes_when_the_node_is_short(free, asked_and_used, victim):
    used = {Work(list, int(asked * GIB), print): int(size * GIB) for asked, size in asked_and_used}
    assert choose_victim(Room(64 * GIB, int(free * GIB)), used) is (None if victim is None else list(used)[victim])


@pytest.mark.parametrize(("usage", "prefix"), [("memory.current", ""), ("memory.usage_in_bytes", "total_")])
def test_a_full_cgroup_costs_one_victim_unless_it_is_full_of_caches(tmp_path, monkeypatch, usage, prefix):
    def fill(anonymous):
        (tmp_path / usage).write_text(f"{GIB}\n")
        (tmp_path / "memory.stat").write_text(f"{prefix}active_anon {anonymous}\n{prefix}inactive_file 99\n")

    async def watch(large, small):
        memory, endings = Memory("here"), asyncio.Queue()
        fill(GIB // 2)
        assert memory.room().shortage < 0
        for process in (small, large):
            memory.watch(
                process, Work(lambda p=process: [p.pid], 0, lambda end, p=process: endings.put_nowait((p, end)))
            )
        fill(GIB - 40 * MIB)
        victim, why = await asyncio.wait_for(endings.get(), PATIENCE_S)
        assert (victim, endings.empty()) == (large, True)
        assert "here had only 40 MiB of its 1 GiB of memory left" in why.text

    monkeypatch.setattr(hardware, "memory_limits", lambda: [(tmp_path, GIB)])
    command = [
        sys.executable,
        "-S",
        "-c",
        "import sys; data = b'x' * int(sys.argv[1]); print(flush=True); sys.stdin.read()",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([*command, str(40 * MIB)], **pipes) as large,
        subprocess.Popen([*command, "1"], **pipes) as small,
    ):
        large.stdout.readline(), small.stdout.readline()
        asyncio.run(watch(large, small))
