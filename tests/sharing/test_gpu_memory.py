"""`gpu_memory` on cards whose sizes come from a mock of NVML."""

import os

import msgspec._core
import pytest

import shoal
from shoal.exceptions import InfeasibleError
from tests.runtime.calls import Actor, echo, run, stay_pending
from tests.sharing.work import in_use

GIB = 2**30
NVML = """
from types import SimpleNamespace

GIB = [16, 40]
class NVMLError(Exception): ...
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: len(GIB)
nvmlDeviceGetHandleByIndex = lambda index: index
nvmlDeviceGetPciInfo = lambda card: SimpleNamespace(domain=0, bus=card, device=0)
nvmlDeviceGetUUID = lambda card: f"GPU-{card}"
nvmlDeviceGetName = lambda card: f"Mock {GIB[card]}"
nvmlDeviceGetMemoryInfo = lambda card: SimpleNamespace(total=GIB[card] * 2**30)
nvmlDeviceGetMigMode = lambda card: (0, 0)

def __getattr__(name):
    def unsupported(*args):
        raise NVMLError(name)
    if name.startswith("__"):
        raise AttributeError(name)
    return 1 if name.startswith("NVML_") else unsupported
"""


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """A card of 16 GiB and one of 40, for the cluster that this process starts next."""
    (tmp_path / "pynvml.py").write_text(NVML)
    (tmp_path / "libnvidia-ml.so.1").symlink_to(msgspec._core.__file__)  # it only has to load
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def card_of(actor):
    [card] = shoal.get(actor.run.remote(shoal.get_gpu_ids))
    return card


def test_gpu_memory_is_a_fraction_of_a_card_that_is_large_enough(cards, start):
    start()
    halves = [Actor.options(gpu_memory=20 * GIB).remote() for _ in range(2)]
    assert [card_of(actor) for actor in halves] == [1, 1]
    assert in_use("GPU") == {"ours": 1}
    waiting = run.options(gpu_memory=17 * GIB).remote(shoal.get_gpu_ids)
    assert stay_pending(waiting)

    small = Actor.options(gpu_memory=4 * GIB).remote()
    assert card_of(small) == 0
    assert in_use("GPU") == {"ours": 1.25}
    shoal.kill(halves[0])
    assert shoal.get(waiting) == [1]


def test_beside_num_gpus_it_picks_the_card_and_too_much_fails_at_once(cards, start):
    start()
    assert shoal.get(run.options(num_gpus=1, gpu_memory=20 * GIB).remote(shoal.get_gpu_ids)) == [1]
    with pytest.raises(InfeasibleError, match=r"echo\(\).*41 GiB"):
        shoal.get(echo.options(gpu_memory=41 * GIB).remote())
