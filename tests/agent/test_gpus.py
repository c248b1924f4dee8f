"""Finding GPUs, against a mock of the NVML and CUDA drivers."""

import uuid
from types import SimpleNamespace

import pynvml
import pytest

from shoal.agent.machine import cuda_order
from shoal.agent.machine.gpus import find_gpus
from shoal.model.nodes import Gpu
from tests.agent.driver import GIB, Card, named, supported

pytestmark = pytest.mark.usefixtures("sysfs")

A, B, C = named("aa1"), named("aa2"), named("cc")
M1, M2 = named("d1", "MIG"), named("d2", "MIG")
ALIKE = [Card(A, 1), Card(B, 2), Card(C, 3)]
MIXED = [Card(A, 1, "T4", 16 * GIB), Card(B, 2, "H100", 80 * GIB)]
SPLIT = [
    Card(A, 1, instances={0: Card(M1, 0, "3g", 20 * GIB, instance_id=2), 3: Card(M2, 0, "1g", 5 * GIB, instance_id=9)})
]


def found(num_gpus=None):
    return [(gpu.id, gpu.selector) for gpu in find_gpus(num_gpus)]


def test_a_machine_without_a_driver_has_no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert found() == []


def test_a_driver_that_does_not_start_counts_as_none(install, monkeypatch):
    install(ALIKE)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: supported(None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert (found(), found(1)) == ([], [(0, "0")])


def test_declared_gpus_are_numbered_from_zero():
    assert find_gpus(2) == (Gpu(0, "0"), Gpu(1, "1"))


@pytest.mark.parametrize(
    ("visible", "expected"), [("5,3,7", [(5, "5"), (3, "3")]), ("GPU-a,MIG-b", [("GPU-a",) * 2, ("MIG-b",) * 2])]
)
def test_declared_gpus_take_their_names_from_the_inherited_list(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert found(2) == expected


@pytest.mark.parametrize("cards", [[], ALIKE])
@pytest.mark.parametrize(("visible", "left"), [("", 0), ("1", 1), ("1,-1,2", 1)])
def test_asking_for_more_than_are_visible_is_refused(install, monkeypatch, cards, visible, left):
    install(cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(ValueError, match=f"num_gpus is 2, but CUDA_VISIBLE_DEVICES='{visible}' leaves only {left}"):
        find_gpus(2)


def test_asking_for_more_than_exist_is_refused(install):
    install(ALIKE)
    with pytest.raises(ValueError, match="num_gpus is 4, but this machine has only 3"):
        find_gpus(4)


@pytest.mark.parametrize(("count", "error"), [(1.5, ValueError), (0.5, ValueError), (-1, ValueError), ("2", TypeError)])
def test_the_count_must_be_a_whole_number(count, error):
    with pytest.raises(error, match="num_gpus"):
        find_gpus(count)


def test_real_cards_are_described_and_selected_by_uuid(install):
    seen = install(ALIKE)
    assert find_gpus(2) == (Gpu(0, A, "A100", 40 * GIB, "0000:01:00.0"), Gpu(1, B, "A100", 40 * GIB, "0000:02:00.0"))
    assert found(0) == []
    assert (seen.open, seen.cuda_environments) == (0, [])


def test_cards_are_numbered_by_bus_without_the_ones_out_of_reach(install):
    install([Card(A, 9), Card(B, 1, hidden=True), Card(C, 4)])
    assert found() == [(0, C), (1, A)]


def test_a_card_that_reports_no_memory_is_still_offered(install):
    install([Card(A, memory=None)])
    assert find_gpus() == (Gpu(0, A, "A100", 0, "0000:00:00.0"),)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2,0", [(2, C), (0, A)]),
        (" 1, 2,", [(1, B), (2, C)]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", [(0, A), (2, C)]),
        ("1,3,0", [(1, B)]),
        ("0,1,0", []),
        (f"0,{B}", [(0, A)]),
        (f"{C},{A}", [(C, C), (A, A)]),
        (f"{C},0", [(C, C)]),
        ("GPU-aa2,GPU-c", [(B, B), (C, C)]),
        ("GPU-c,GPU-aa,GPU-aa1", [(C, C)]),
        (f"GPU-ff,{A}", []),
        (f"GPU-c,{C}", []),
    ],
)
def test_an_inherited_list_is_read_as_cuda_reads_it(install, monkeypatch, visible, expected):
    install(ALIKE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert found() == expected


def test_an_index_among_different_cards_is_cudas(install, monkeypatch):
    seen = install(MIXED, cuda=[B, A])
    assert found() == [(0, B), (1, A)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert find_gpus() == (Gpu(0, B, "H100", 80 * GIB, "0000:02:00.0"),)
    assert ["CUDA_VISIBLE_DEVICES" in environment for environment in seen.cuda_environments] == [False, False]


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [("CUDA_DEVICE_ORDER", "PCI_BUS_ID", [(0, A), (1, B)]), ("CUDA_VISIBLE_DEVICES", A, [(A, A)])],
)
def test_cuda_is_not_started_when_its_order_is_known_or_unused(install, monkeypatch, variable, value, expected):
    seen = install(MIXED, cuda=[B, A])
    monkeypatch.setenv(variable, value)
    assert (found(), seen.cuda_environments) == (expected, [])


def test_no_index_is_guessed_when_cuda_cannot_be_asked(install, monkeypatch):
    install(MIXED)
    assert found() == [(A, A), (B, B)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    assert found() == [(1, "1")]


def test_each_mig_instance_is_a_gpu(install):
    install(SPLIT, cuda=[M1])
    assert find_gpus() == (Gpu(0, M1, "3g", 20 * GIB, "0000:01:00.0"), Gpu(M2, M2, "1g", 5 * GIB, "0000:01:00.0"))


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(f"{M2},{M1}", [M2, M1]), ("MIG-d2", [M2]), (f"MIG-{A}/9/0", [M2]), (f"MIG-{A}/5/0", []), (A, [M1]), ("0", [M1])],
)
def test_mig_instances_can_be_named(install, monkeypatch, visible, expected):
    install(SPLIT, cuda=[M1])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.selector for gpu in find_gpus()] == expected


def libcuda(uuids, uuid_function="cuDeviceGetUuid_v2", status=0):
    def store(pointer, value):
        pointer.contents.value = value

    return SimpleNamespace(
        cuInit=lambda flags: status,
        cuDeviceGetCount=lambda count: store(count, len(uuids)),
        cuDeviceGet=lambda device, ordinal: store(device, 100 + ordinal),
        **{uuid_function: lambda buffer, device: setattr(buffer, "raw", uuids[device.value - 100].bytes)},
    )


@pytest.mark.parametrize("uuid_function", ["cuDeviceGetUuid", "cuDeviceGetUuid_v2"])
def test_cuda_is_asked_for_each_device_in_turn(uuid_function):
    uuids = [uuid.UUID(B[4:]), uuid.UUID(A[4:])]
    assert cuda_order.device_uuids(libcuda(uuids, uuid_function)) == uuids


def test_a_cuda_error_is_not_taken_for_an_empty_list():
    with pytest.raises(OSError, match="cuInit failed with CUDA error 100"):
        cuda_order.device_uuids(libcuda([], status=100))
