"""The GPUs that a node offers, and the names under which its workers are given them.

NVML lists the cards, but CUDA may number them differently. So an index here is always CUDA's, and a worker is given
its card by UUID, which both agree on.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shoal.agent.machine import topology
from shoal.agent.machine.nvml import opened
from shoal.model.nodes import Gpu
from shoal.model.resources import UNIT, to_units

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_CUDA_TIMEOUT_S = 60


class _Device(NamedTuple):
    """A whole card or a MIG instance."""

    uuid: str  # starts with "GPU-" or "MIG-"
    model: str
    memory: int
    card: str  # the UUID of the card that it is, or is part of
    handle: object  # NVML's, for that card
    path: str = ""  # the older name of a MIG instance: MIG-<card>/<GPU instance>/<compute instance>

    def as_gpu(self, gpu_id: int | str) -> Gpu:
        return Gpu(gpu_id, self.uuid, self.model, self.memory)


def find_gpus(num_gpus: float | None = None) -> tuple[Gpu, ...]:
    """The first `num_gpus` of the GPUs that this process may use, or all of them.

    On a machine with none, `num_gpus` declares that many.
    """
    wanted = None if num_gpus is None else _whole(num_gpus)
    visible = os.environ.get(_VISIBLE)
    if wanted == 0:
        return ()
    with opened() as nvml:
        if nvml and (devices := _nvml_devices(nvml)):
            gpus = _first(wanted, _all_real(devices) if visible is None else _visible_real(visible, devices))
            return topology.located(nvml, gpus, {device.uuid: device.handle for device in devices})
    return declare_gpus(wanted or 0)


def declare_gpus(count: int) -> tuple[Gpu, ...]:
    """Cards that are taken on trust, named by the inherited CUDA_VISIBLE_DEVICES or else by number."""
    visible = os.environ.get(_VISIBLE)
    return _first(count, list(map(_unseen, range(count))) if visible is None else _select(visible, _unseen, _unseen))


def _first(wanted: int | None, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    visible = os.environ.get(_VISIBLE)
    if wanted is not None and wanted > len(gpus):
        if visible is None:
            raise ValueError(f"num_gpus is {wanted}, but this machine has only {len(gpus)}. Ask for fewer.")
        raise ValueError(
            f"num_gpus is {wanted}, but {_VISIBLE}={visible!r} leaves only {len(gpus)} visible. "
            "Ask for fewer, or change that variable."
        )
    return tuple(gpus[:wanted])


def _whole(num_gpus: float) -> int:
    cards, rest = divmod(to_units("num_gpus", num_gpus), UNIT)
    if rest:
        raise ValueError(f"A node's num_gpus must be a whole number, not {num_gpus!r}.")
    return cards


def _unseen(gpu_id: int | str) -> Gpu:
    """A card of which only the name is known."""
    return Gpu(gpu_id, str(gpu_id))


def _select(visible: str, by_index: Callable[[int], Gpu | None], by_name: Callable[[str], Gpu | None]) -> list[Gpu]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does.

    The first entry decides between indices and names, an invalid entry ends the list, and a repeat hides every card.
    """
    entries = [entry.strip() for entry in visible.split(",")]
    named = entries[0].startswith(("GPU-", "MIG-"))
    chosen: dict[str, Gpu] = {}
    for entry in entries:
        if named:
            gpu = by_name(entry) if entry.startswith(("GPU-", "MIG-")) else None
        else:
            digits = re.match(r"\+?[0-9]+", entry)
            gpu = by_index(int(digits[0])) if digits else None
        if gpu is None:
            break
        if gpu.selector in chosen:
            return []
        chosen[gpu.selector] = gpu
    return list(chosen.values())


def _all_real(devices: Sequence[_Device]) -> list[Gpu]:
    numbered = _in_cuda_order(devices) or []
    # A device with no known index, as most MIG instances are, goes by its UUID.
    return [device.as_gpu(index) for index, device in enumerate(numbered)] + [
        device.as_gpu(device.uuid) for device in devices if device not in numbered
    ]


def _visible_real(visible: str, devices: Sequence[_Device]) -> list[Gpu]:
    numbered = _in_cuda_order(devices) if re.match(r"\s*\+?[0-9]", visible) else None

    def by_index(index: int) -> Gpu | None:
        if numbered is None:
            # We cannot tell which card this is, but a worker's CUDA will read the index as it was meant.
            return _unseen(index) if index < len(devices) else None
        return numbered[index].as_gpu(index) if index < len(numbered) else None

    def by_name(name: str) -> Gpu | None:
        found = [device for device in devices if device.uuid.startswith(name) or device.path == name]
        if not found:
            # The name of a card that is split by MIG stands for its first instance.
            found = list({device.card: device for device in devices[::-1] if device.card.startswith(name)}.values())
        return found[0].as_gpu(found[0].uuid) if len(found) == 1 else None

    return _select(visible, by_index, by_name)


def _in_cuda_order(devices: Sequence[_Device]) -> Sequence[_Device] | None:
    """The devices that CUDA numbers, in its order, or None if it cannot say."""
    # CUDA puts the fastest card first, and leaves equal ones in bus order.
    alike = len({(device.model, device.memory) for device in devices}) == 1
    whole = all(device.uuid == device.card for device in devices)
    if whole and (alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"):
        return devices

    by_digits = {device.uuid[len("GPU-") :]: device for device in devices}
    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", str(Path(__file__).with_name("cuda_order.py"))],
            env={name: value for name, value in os.environ.items() if name != _VISIBLE},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
            timeout=_CUDA_TIMEOUT_S,
        )
        return [by_digits[digits] for digits in answer.stdout.split()]
    except (OSError, subprocess.SubprocessError, KeyError):
        return None


def _nvml_devices(nvml: Any) -> list[_Device]:
    """The devices that this process can reach, in the order of their cards on the PCI bus."""
    cards = []
    for index in range(nvml.nvmlDeviceGetCount()):
        # The count includes cards that a device cgroup hides or that have fallen off the bus. CUDA skips those.
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            pci = nvml.nvmlDeviceGetPciInfo(handle)
            cards.append(((pci.domain, pci.bus, pci.device), list(_devices_of_card(nvml, handle))))
    return [device for _, devices in sorted(cards, key=lambda card: card[0]) for device in devices]


def _devices_of_card(nvml: Any, handle: object) -> Iterator[_Device]:
    """The card itself, or its instances if MIG is on."""
    card = nvml.nvmlDeviceGetUUID(handle)

    def describe(device: object, path: str = "") -> _Device:
        memory = 0
        with suppress(nvml.NVMLError):  # a card that shares the host's memory reports none
            memory = nvml.nvmlDeviceGetMemoryInfo(device).total
        return _Device(nvml.nvmlDeviceGetUUID(device), nvml.nvmlDeviceGetName(device), memory, card, handle, path)

    split = False
    with suppress(nvml.NVMLError):  # most cards do not support MIG
        current, _pending = nvml.nvmlDeviceGetMigMode(handle)
        split = current == nvml.NVML_DEVICE_MIG_ENABLE
    if not split:
        yield describe(handle)
        return
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(nvml.NVMLError):  # an empty slot
            instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            ids = nvml.nvmlDeviceGetGpuInstanceId(instance), nvml.nvmlDeviceGetComputeInstanceId(instance)
            yield describe(instance, f"MIG-{card}/{ids[0]}/{ids[1]}")
