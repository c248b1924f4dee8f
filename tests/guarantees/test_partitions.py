"""Real services in network namespaces, while the network between them fails."""

import contextlib
import os
import signal
import tempfile
import threading

import pytest

import shoal
from shoal.exceptions import ActorUnavailableError, ClusterError
from shoal.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.guarantees import chaos_lab
from tests.runtime.support import PATIENCE_S, eventually, is_running, wait_for_exit

pytestmark = pytest.mark.skipif(not chaos_lab.is_possible(), reason="making namespaces needs root and iproute2")
LARGE = 3_000_001  # bytes


@contextlib.contextmanager
def laboratory(**settings):
    with tempfile.TemporaryDirectory() as folder, chaos_lab.Lab(folder, node_timeout="3s", **settings) as lab:
        lab.a, lab.b = lab.add("a"), lab.add("b")
        yield lab
        for machine in lab.machines.values():
            assert "Traceback" not in lab.log(machine)


@pytest.fixture(scope="module")
def shared():
    with laboratory() as lab:
        yield lab


@pytest.fixture
def lab(shared):
    eventually(lambda: is_up(shared, "a", "b"))
    return shared


def is_up(lab, *names):
    with contextlib.suppress(ClusterError):
        return all(lab.nodes()[name].state == "up" for name in names)


@contextlib.contextmanager
def program(machine):
    with machine.inside(), shoal.init(machine.address):
        yield


@contextlib.contextmanager
def cut(lab, *machines):
    mend = lab.cut(*machines)
    try:
        yield
    finally:
        mend()


def get(refs):
    return shoal.get(refs, timeout=2 * PATIENCE_S)


def task(function, on=None, **options):
    return shoal.remote(function).options(resources={on: 1} if on else {}, **options)


def rather_on(name):
    (node,) = (node["NodeID"] for node in shoal.nodes() if name in node["Resources"])
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}


def where():
    return os.readlink("/proc/thread-self/ns/net")


def counter(on=None, **options):
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

        def pid(self):
            return os.getpid()

    return shoal.remote(Counter).options(resources={on: 1} if on else {}, **options).remote()


def waiting_job(board, name):
    """It posts its process id, and succeeds once it is released."""
    return ["sh", "-c", 'echo $$ >> "$0"; until [ -e "$0 released" ]; do sleep 0.1; done', f"{board.folder}/{name}"]


def test_a_node_that_returns_has_its_stale_work_stopped_and_its_jobs_adopted(lab, board):
    def answer():
        place = os.readlink("/proc/self/ns/net")
        if board.post("task") == 1:
            board.wait("task released")
            board.post("stale result")
        return place

    with program(lab.gateway), shoal.JobClient(lab.gateway.address) as jobs:
        actor, result = counter(max_restarts=1, num_cpus=0, **rather_on("a")), task(answer, **rather_on("a")).remote()
        job = jobs.submit(waiting_job(board, "job"), on=["a"], retries=1)
        stale = [get(actor.pid.remote()), *board.wait("task")]
        (running,) = board.wait("job")
        with cut(lab, lab.a):
            board.release()
            board.wait("stale result")
            assert get(result) == lab.b.name
            assert get(actor.pid.remote()) not in stale
            assert all(map(is_running, [running, *stale]))
        wait_for_exit(*stale)
        eventually(lambda: is_up(lab, "a"))
        board.release("job")
        assert jobs.wait(job).state == "succeeded"
        assert (board.read("job"), get(result)) == ([running], lab.b.name)


def test_a_job_on_a_lost_node_runs_again_only_if_it_allows_retries(board):
    with laboratory(rejoin_timeout="0.1s", head_timeout="6s") as lab, shoal.JobClient(lab.gateway.address) as jobs:
        once = jobs.submit(waiting_job(board, "once"), on=["a"])
        again = jobs.submit(waiting_job(board, "again"), on=["a"], retries=1)
        stale = board.wait("once") + board.wait("again")
        with program(lab.a), cut(lab, lab.a):
            assert jobs.wait(once).state == "failed"
            assert "did not come back" in jobs.why(once)
            # A program that is cut off from the head waits for `head_timeout`, and no longer.
            with pytest.raises(ClusterError, match="The head could not be reached for 6"):
                get(task(where, "b").remote())
            assert all(map(is_running, stale))
        wait_for_exit(*stale)
        board.release("again")
        assert jobs.wait(again).state == "succeeded"
        assert (len(board.read("once")), len(board.read("again"))) == (1, 2)


def test_a_program_on_a_node_that_is_cut_off_goes_on_and_is_told_why_it_ends(lab, capsys):
    with program(lab.a):
        actor = counter("a")
        assert get(actor.add.remote()) == 1
        with cut(lab, lab.a):
            waiting = task(where, "b").remote()
            eventually(lambda: "(shoal) The head cannot be reached" in capsys.readouterr().err)
            eventually(lambda: lab.nodes()["a"].state == "away")
            assert get(actor.add.remote()) == 2
        with pytest.raises(ClusterError, match="The head has given this node up"):
            get(waiting)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_agent_is_lost_and_its_workers_exit(lab, signum):
    with program(lab.gateway):
        actor = counter(max_restarts=1, max_task_retries=1, num_cpus=0, **rather_on("b"))
        first = get(actor.pid.remote())
        lab.b.send(signum)
        eventually(lambda: get(actor.pid.remote()) != first)
        assert lab.nodes()["b"].state == "away"
        if signum == signal.SIGSTOP:
            lab.b.send(signal.SIGCONT)
        wait_for_exit(first)
        if signum == signal.SIGKILL:
            lab.b.stop()
            lab.b.start_agent()


def test_resets_of_the_heads_connections_lose_and_repeat_nothing(lab, board):
    with program(lab.a), shoal.JobClient(lab.a.address) as jobs:
        actor, submitted = counter("b"), []
        command = ["sh", "-c", f'echo $SHOAL_JOB_ID >> "{board.folder}/ran"']
        before = lab.log(lab.head).count("is away")
        for number in range(1, 7):
            submitting = threading.Thread(target=lambda: submitted.append(jobs.submit(command)))
            submitting.start()
            placed = task(where, "b", max_retries=0, num_cpus=number / 10).remote()
            eventually((lab.head, lab.a, lab.b)[number % 3].reset_connections)
            assert get([actor.add.remote(), placed]) == [number, lab.b.name]
            submitting.join()
        assert [jobs.wait(id).state for id in submitted] == ["succeeded"] * 6
        assert sorted(board.read("ran")) == sorted(map(int, submitted))
        assert lab.log(lab.head).count("is away") == before


def test_a_reset_of_the_heads_probe_is_not_taken_for_the_agents_death(lab):
    with program(lab.a):
        actor = counter("b")
        assert get(actor.add.remote()) == 1
        lab.b.send(signal.SIGSTOP)  # so that it does not connect again, which would end the probing
        try:
            for _ in ("the agent's connection", "the probe", "the next probe"):
                eventually(lambda: lab.head.reset_connections(to=lab.b))
        finally:
            lab.b.send(signal.SIGCONT)
        assert get([task(where, "b").remote(), actor.add.remote()]) == [lab.b.name, 2]


def test_a_stopped_head_is_reported_as_away_and_loses_no_node(lab):
    with program(lab.a):
        actor = counter("b")
        assert get(actor.add.remote()) == 1
        lab.head.send(signal.SIGSTOP)
        try:
            waiting = task(where, "b").remote()
            with pytest.raises(ClusterError, match="head is away"):
                lab.nodes()
            assert get(actor.add.remote()) == 2
        finally:
            lab.head.send(signal.SIGCONT)
        assert get([waiting, actor.add.remote()]) == [lab.b.name, 3]


def test_two_nodes_that_reach_only_the_head_share_values_and_tasks_go_elsewhere(lab, board):
    def held():
        if board.post("task") == 1:
            board.wait("task released")
        return os.readlink("/proc/self/ns/net")

    with program(lab.a):
        data = os.urandom(LARGE)
        large = task(lambda: bytes(reversed(data)), "b", max_retries=0).remote()
        actor = counter("b", num_cpus=0)
        shoal.wait([large])
        assert get(actor.add.remote()) == 1
        moved = task(held, **rather_on("b")).remote()
        board.wait("task")
        with cut(lab, lab.a, lab.b):
            board.release()
            unanswered = actor.add.remote()
            assert get(large) == data[::-1]
            assert get(moved) == lab.a.name
            with pytest.raises(ActorUnavailableError, match=f"could not be reached at {lab.b.host}"):
                get(unanswered)
            with pytest.raises(ClusterError, match=f"can run only on node .* could not be reached at {lab.b.host}"):
                get(task(where, "b").remote())
            assert is_up(lab, "a", "b")
        assert get(actor.add.remote()) == 2  # the call that was given up never arrives
        assert get(task(where, "b", num_cpus=2).remote()) == lab.b.name  # no lease was left behind


def test_a_gateway_that_no_node_can_connect_to_does_all_that_another_can(lab):
    with program(lab.add("laptop", gateway=True, host=chaos_lab.BEHIND_NAT)):
        data = os.urandom(LARGE)
        inner = [shoal.put(data), shoal.put(1)]
        there = task(lambda direct, refs: (direct + shoal.get(refs[0]), shoal.get(refs[1])), "a").remote(data, inner)
        assert get(there) == (data + data, 1)
        eventually(lab.machines["laptop"].reset_connections)
        assert get(counter("b").add.remote()) == 1


def test_a_message_that_takes_longer_than_the_timeout_loses_no_node(lab, tmp_path):
    (tmp_path / "weights").write_bytes(os.urandom(1_000_000))
    slow = lab.add("slow", gateway=True)
    slow.throttle("1600kbit")
    with slow.inside(), shoal.init(slow.address, runtime_env={"working_dir": str(tmp_path)}):
        assert get(task(lambda: os.path.getsize("weights")).remote()) == 1_000_000
