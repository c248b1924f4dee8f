"""Cards that something outside the cluster uses. The agents are real, and their NVML is a mock."""

import json
import os
import subprocess
import sys
import uuid

import pytest

import shoal
from shoal.client.devices import list_devices
from shoal.runtime import current
from shoal.util import placement_group
from shoal.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.cluster.work import Keeper, run
from tests.runtime.support import eventually

SITE = """
import json, pathlib, sys, types
if "shoal.agent.main" in " ".join(sys.orig_argv) or "shoal.embedded" in " ".join(sys.orig_argv):
    import pynvml
    from shoal.agent.machine import cards, nvml
    from tests.agent import driver

    state = lambda: json.loads(pathlib.Path(__file__).with_name("state.json").read_text())
    found = [driver.Card(name, bus) for bus, name in enumerate(state()["cards"])]
    vars(pynvml).update(driver.functions(found, types.SimpleNamespace(open=0)))
    pynvml.nvmlDeviceGetComputeRunningProcesses = lambda card: [
        types.SimpleNamespace(pid=pid) for pid in state()["pids"][card.bus]
    ]
    nvml.has_driver = lambda: True
    cards._PERIOD = state()["period"]
"""


class Machine:
    """Two cards that no other run of the tests has. `period` is how often the agents started from now on look."""

    def __init__(self, folder):
        self._file = folder / "state.json"
        self._state = {"cards": [f"GPU-{uuid.uuid4()}" for _ in range(2)]}
        self.set(pids=[[], []], period=0.02)

    def set(self, **changes):
        self._state |= changes
        (draft := self._file.with_suffix(".new")).write_text(json.dumps(self._state))
        draft.replace(self._file)


@pytest.fixture
def machine(tmp_path, monkeypatch, pytestconfig):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{pytestconfig.rootpath}")
    for name in ("CUDA_VISIBLE_DEVICES", "SHOAL_SHARE_GPUS"):
        monkeypatch.delenv(name, raising=False)
    shoal.shutdown()
    yield Machine(tmp_path)
    shoal.shutdown()


@pytest.fixture
def outsider():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


def unavailable():
    return list_devices(current.get().session, shoal.DeviceName())[0].unavailable


def card(**options):
    return run.options(num_gpus=1, max_retries=0, **options).remote(shoal.get_gpu_ids)


def test_a_card_in_outside_use_is_shown_and_not_handed_out_until_that_ends(machine, outsider, fresh):
    machine.set(pids=[[outsider], []])
    cluster = fresh({"num_gpus": None})
    waiting = card(device="/gpu:0")
    assert shoal.get([card() for _ in range(4)]) == [[1]] * 4
    environment = os.environ | {"SHOAL_ADDRESS": cluster.address}
    drawing = subprocess.check_output([sys.executable, "-m", "shoal", "devices"], env=environment, text=True)
    assert [
        f"in use outside Shoal (cat, pid {outsider})" in line for line in drawing.splitlines() if "GPU:" in line
    ] == [
        True,
        False,
    ]
    assert shoal.wait([waiting], timeout=0)[0] == []
    machine.set(pids=[[], []])
    assert shoal.get(waiting) == [0]


@shoal.actor(num_gpus=1)
class Booked:
    def cards(self):
        return shoal.get_gpu_ids()


@pytest.mark.parametrize(
    "start",
    [
        card,
        lambda: Keeper.options(num_gpus=1).remote().run.remote(shoal.get_gpu_ids),
        lambda: Booked().cards(),
        lambda: card(scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group([{"CPU": 1, "GPU": 2}]))),
    ],
    ids=["task", "actor", "booked", "group"],
)
def test_work_moves_on_when_its_card_was_taken_since_the_last_look(machine, outsider, start):
    machine.set(period=3600)
    shoal.init(num_cpus=2)
    machine.set(pids=[[outsider], []])
    assert (shoal.get(start()), list(unavailable())) == ([1], [0])


def test_a_program_that_uses_a_card_itself_can_still_give_it_to_its_tasks(machine):
    machine.set(pids=[[os.getpid()], [os.getpid()]])
    shoal.init(num_cpus=2)
    assert shoal.get(card()) == [0]


def test_two_embedded_clusters_take_different_cards(machine):
    source = """if True:
        import sys, shoal
        shoal.init(num_cpus=1)
        @shoal.remote(num_gpus=1)
        class Holder:
            def cards(self):
                return shoal.get_gpu_ids()
        holder = Holder.remote()
        print(*shoal.get(holder.cards.remote()), flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        shoal.init(num_cpus=1)
        holder = Keeper.options(num_gpus=1).remote()
        [ours], theirs = shoal.get(holder.run.remote(shoal.get_gpu_ids)), int(other.stdout.readline())
        assert {ours, theirs} == {0, 1}
        eventually(lambda: "another Shoal cluster" in unavailable().get(theirs, ""))
        waiting = card()
    assert shoal.get(waiting) == [theirs]
