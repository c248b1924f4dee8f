"""Short versions of `tests.guarantees.chaos` and `tests.guarantees.soak`, and tests of what they have found."""

import os
import re
import signal
import tempfile
import threading
from pathlib import Path

import pytest

import shoal
from shoal.model.messages.cluster import Sync
from shoal.testing import Cluster
from shoal.wire.codec import Sender, respond
from shoal.wire.reactor import Reactor, Waiter
from tests.guarantees import chaos, chaos_lab, soak
from tests.runtime.support import PATIENCE_S, eventually


@pytest.mark.skipif(not chaos_lab.is_possible(), reason="making namespaces needs root and iproute2")
def test_one_fault_of_each_kind_changes_no_answer_and_leaves_nothing_behind():
    with tempfile.TemporaryDirectory() as folder:
        faults, outcomes, wrong = chaos.run(folder, seed=0, count=10)
    assert (len(faults), wrong) == (10, [])
    assert all(outcomes[f"{kind}: right"] for kind in ("nested tasks", "GPU tasks", "actor calls", "jobs"))


def test_nothing_is_kept_for_work_that_has_ended():
    """A leak keeps pace with the rounds. Caches and idle processes soon fall behind."""
    with soak.soaking(thorough=False) as load:
        load.round(0, in_full=True)
        before, suspects = load.census(), None
        for number in range(1, 13):
            load.round(number, in_full=False)
            grown = {name for name, count in soak.growth(before, load.census()).items() if count >= number}
            # Only the long run can judge the shapes that the scheduler caches, and what awaits a heartbeat or a timer.
            suspects = {
                name for name in grown & (suspects or grown) if not re.search("Catalogue|Outgoing|[tT]imers", name)
            }
            if not suspects:
                return
        pytest.fail(f"These keep growing: {suspects}")


def test_an_agent_removes_what_a_killed_one_had_spilled():
    with Cluster() as cluster:
        node = cluster.add_node(num_cpus=1, object_store_memory=2**20)
        folder = Path(cluster.address).parents[2]
        shoal.init(cluster.address)
        value = shoal.remote(lambda: bytes(2**22)).remote()
        shoal.wait([value], fetch_local=False)
        (spilled,) = [path for path in folder.glob("shoal-*/*/*") if path.stat().st_size >= 2**22]
        cluster.restart_agent(node)
        assert not spilled.exists()


def test_a_worker_that_is_killed_as_it_is_forked_costs_a_task_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "def die_once():\n"
        "    if not os.path.exists(__file__ + '.done'):\n"
        "        os.mkdir(__file__ + '.done')\n"
        "        os.kill(os.getpid(), 9)\n"
        "os.register_at_fork(after_in_child=die_once)"
    )
    with shoal.init(num_cpus=1, runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}}):
        assert shoal.get(shoal.remote(lambda: 1).options(max_retries=0).remote()) == 1
    assert (tmp_path / "sitecustomize.py.done").exists()


def test_a_fault_in_a_handler_leaves_no_asker_waiting():
    replies = []
    with pytest.raises(KeyError):
        respond(Sender(b"asker", 7), lambda *_: {}["secret"], Sync(), lambda *reply: replies.append(reply))
    ((process, refusal, ticket),) = replies
    assert (process, ticket) == (b"asker", 7)
    assert "A fault in Shoal (KeyError)" in refusal.text and "secret" not in refusal.text


def test_a_wait_ends_for_a_signal_that_another_thread_took():
    def interrupt(*_):
        raise KeyboardInterrupt

    def take_signal():
        eventually(lambda: "poll" in Path(f"/proc/self/task/{os.getpid()}/wchan").read_text())
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR2)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    reactor, waiter, before = Reactor(), Waiter(), signal.signal(signal.SIGUSR2, interrupt)
    threading.Thread(target=take_signal).start()
    (alarm := threading.Timer(PATIENCE_S, reactor.run, (reactor.wake, waiter))).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            reactor.wait(waiter)
        assert waiter.remaining
    finally:
        alarm.cancel()
        signal.signal(signal.SIGUSR2, before)
