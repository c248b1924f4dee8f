"""Keeping off the cards that others use: real locks and real processes, named by a mock of NVML."""

import os
import subprocess
import uuid

import pytest

from shoal.agent.machine import outsiders
from shoal.agent.machine.cards import Cards
from shoal.agent.machine.gpus import find_gpus
from shoal.model.nodes import Gpu
from tests.agent.driver import Card

LOCKED = "in use by another Shoal cluster on this machine"
UNSEEN = 2**22 + 1  # above every process id


@pytest.fixture
def machine(install):
    """Two cards that no other run of the tests has."""
    cards = [Card(f"GPU-{uuid.uuid4()}", bus) for bus in (1, 2)]
    install(cards)
    return cards


@pytest.fixture
def agent(machine):
    """Makes `Cards` whose `reports` are what they have told the head."""
    made = []

    def agent(gpus=None, program=None):
        reports = []
        made.append(cards := Cards(gpus or find_gpus(), reports.append, program))
        cards.reports = reports
        return cards

    yield agent
    for cards in made:
        for lease in range(10):
            cards.release(lease)


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Lays out a process that does not descend from this one."""
    monkeypatch.setattr(outsiders, "_PROCESSES", tmp_path)

    def process(pid, name):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / str(pid) / "stat").write_text(f"{pid} ({name[:15]}) S 0 7 7 0 -1")
        return pid

    return process


def test_a_card_is_locked_from_its_first_lease_to_the_end_of_its_last(agent):
    ours, theirs = agent(), agent()
    assert [ours.claim(1, [0]), ours.claim(2, [0]), theirs.claim(1, [0]), theirs.claim(2, [1])] == [1, 1, 0, 1]
    ours.release(1)
    theirs.look()
    assert theirs.reports == [{0: LOCKED}]
    ours.release(2)
    theirs.look()
    assert theirs.reports == [{0: LOCKED}, {}]
    assert theirs.claim(3, [0])


def test_a_refused_lease_keeps_none_of_its_cards(agent):
    ours, theirs = agent(), agent()
    assert [ours.claim(1, [1]), theirs.claim(1, [0, 1]), ours.claim(2, [0])] == [True, False, True]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another account")
def test_the_lock_binds_other_accounts(agent):
    ours, theirs = agent(), agent()
    assert ours.claim(1, [0])
    os.seteuid(65534)
    try:
        claims = [theirs.claim(1, [0]), theirs.claim(2, [1])]
    finally:
        os.seteuid(0)
    assert (claims, ours.claim(2, [1])) == ([False, True], False)


def test_declared_cards_are_not_locked(agent):
    assert [agent([Gpu(0, "0")]).claim(1, [0]) for _ in range(2)] == [True, True]


def test_an_outside_process_keeps_its_card_until_it_ends(agent, machine, process):
    cards = agent()
    machine[1].pids = [process(41, "a) b\x1b")]
    assert not cards.claim(1, [1])
    machine[1].pids = []
    cards.look()
    assert cards.reports == [{1: r"in use outside Shoal (a) b\x1b, pid 41)"}, {}]
    assert cards.claim(2, [1])


@pytest.mark.parametrize("name", ["Xorg", "gnome-shell", "gnome-remote-desktop-daemon", "nvidia-cuda-mps-server"])
def test_a_display_server_does_not_count(agent, machine, process, name):
    machine[0].pids = [process(41, name)]
    assert agent().claim(1, [0])


def test_a_client_of_mps_counts(agent, machine, process):
    machine[0].mps_pids = [process(41, "python")]
    assert not agent().claim(1, [0])


def test_our_own_processes_and_program_do_not_count_but_another_on_a_shared_card_does(agent, machine):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        machine[0].pids = [worker.pid, os.getppid()]
        embedded = agent(program=os.getppid())
        assert embedded.claim(1, [0])
        embedded.release(1)

        machine[0].pids = [worker.pid]
        cards = agent()
        assert cards.claim(1, [0])
        machine[0].pids.append(os.getppid())
        assert not cards.claim(2, [0])


def test_a_process_that_cannot_be_seen_counts_unless_the_card_is_ours(agent, machine):
    cards = agent()
    assert cards.claim(1, [0])
    machine[0].pids = machine[1].pids = [UNSEEN]
    cards.look()
    assert cards.unavailable == {1: f"in use outside Shoal (pid {UNSEEN})"}


def test_a_card_that_cannot_list_its_processes_is_handed_out(agent, machine):
    machine[0].pids = None
    assert agent().claim(1, [0])


def test_sharing_can_be_allowed(agent, machine, monkeypatch):
    machine[0].pids = [UNSEEN]
    monkeypatch.setenv("SHOAL_SHARE_GPUS", "1")
    assert agent().claim(1, [0])
